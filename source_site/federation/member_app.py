"""The only code that a member runs for a coordinator. A message selects a handler and supplies only data."""

import reprlib
import zlib
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from protocol.bundle.manifest import SiteReference
from protocol.site.directory import Site
from shared.config.plan import Plan
from shared.config.structure import Structure
from shared.config.validation import check_condition
from shared.errors import PolicyError, TrainingError
from shared.html.model_page import render_model_page
from shared.models.format import MODEL_FILENAMES, ModelMetadata, ValidatedModel
from shared.models.loading import deserialize_model
from shared.models.provenance import Provenance
from shared.models.store import MODEL_PAGE_FILENAME, StoredModel
from shared.networks.segmenter import Segmenter
from shared.training.loop import LossHistory, RunContext
from shared.training.stages import SOURCE_TRAINING
from shared.training.supervised import Trainer
from source_site.federation import messages
from source_site.federation.messages import DatasetSummary, FederatedRunConfig, PreparationReply
from source_site.federation.serialization import (
    EXAMPLE_COUNT_KEY,
    build_record_dict,
    extract_arrays,
    parse_config_record,
)
from source_site.federation.weights import get_batch_norm_arrays, get_parameter_arrays, load_arrays, validate_arrays
from source_site.mixtures.fitting import fit_pooled_bank
from source_site.perturbation import round_to_two_significant_digits
from source_site.privacy.audit import PATIENTS_FILENAME, compute_model_files_digest
from source_site.release.approvals import CONTRIBUTORS_FILENAME, Contributors
from source_site.training.cohort_statistics import aggregate_held_out_dice, compute_held_out_dice, measure_cohort
from source_site.training.dataset_split import DatasetSplit, PreprocessedDataset
from source_site.training.model_files import build_patient_record
from source_site.training.planning import compute_cohort_axis_directions, compute_median_spacing_and_extent
from source_site.training.presets import PRESETS


class MemberApp:
    """Handles the coordinator's requests on the local dataset. A malformed request raises ValueError."""

    def __init__(self, site: Site, dataset_split: DatasetSplit, run_context: RunContext) -> None:
        self._site = site
        self._dataset_split = dataset_split
        self._run_context = run_context
        self._preprocessed_dataset: PreprocessedDataset | None = None
        self._cached_trainer: tuple[FederatedRunConfig, Trainer] | None = None
        self.model: StoredModel | None = None
        """The federated model, or None until it is delivered."""
        self._app = ClientApp()
        self._app.train()(_wrap_handler(self._train_round))
        for kind, handler in (
            (messages.FINGERPRINT, self._summarize_dataset),
            (messages.PREPARE, self._prepare_dataset),
            (messages.CALIBRATE, self._calibrate_batch_norm),
            (messages.BANK, self._fit_bank),
            (messages.DELIVER, self._store_model),
        ):
            self._app.query(kind.removeprefix("query."))(_wrap_handler(handler))

    def handle_message(self, kind: str, content: RecordDict) -> RecordDict:
        """Enforce the site's policy, run the handler for `kind`, and return the content of the reply."""
        self.enforce_min_patient_count()
        context = Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})
        return self._app(Message(content, 0, kind), context).content

    def enforce_min_patient_count(self) -> int:
        """Return the policy's `min_patients`, or raise PolicyError if the site has fewer training patients.

        The policy is read on each call, so that a stricter value applies immediately.
        """
        min_patient_count = self._site.read_settings().policy.min_patient_count
        patient_count = self._dataset_split.training_fingerprint.patient_count
        if patient_count < min_patient_count:
            raise PolicyError(
                f"This site would train on {patient_count} patient(s), and `min_patients` in "
                f"{self._site.settings_path} is {min_patient_count}. "
                "Nothing was sent. Add patients, or have the policy changed."
            )
        return min_patient_count

    def _summarize_dataset(self, content: RecordDict) -> RecordDict:
        fingerprint = self._dataset_split.training_fingerprint
        geometries = [case.geometry for case in fingerprint.cases]
        axis_directions = compute_cohort_axis_directions(geometries)
        spacing, extent_mm = compute_median_spacing_and_extent(geometries, axis_directions)
        summary_fields = {
            "patient_count": fingerprint.patient_count,
            "min_patient_count": self.enforce_min_patient_count(),
            "channels": fingerprint.channels,
            "structures": [
                Structure(name, value, fingerprint.codes.get(name)) for value, name in fingerprint.labels.items()
            ],
            "axis_directions": axis_directions.tolist(),
            "spacing": list(map(round_to_two_significant_digits, spacing)),
            "extent_mm": list(map(round_to_two_significant_digits, extent_mm)),
            "body_size_mm": round_to_two_significant_digits(median(case.body_size_mm for case in fingerprint.cases)),
            "has_gpu": self._run_context.device_context.is_gpu,
        }
        return build_record_dict(DatasetSummary.model_validate(summary_fields))

    def _prepare_dataset(self, content: RecordDict) -> RecordDict:
        run_config = _parse_run_config(content)
        plan = run_config.plan
        cases, patient_ids = self._preprocess_dataset(plan).get_subset(held_out=False)
        exact_step_count = PRESETS[run_config.preset].compute_step_count(cases, plan, self._run_context.device_context)
        step_count = round(round_to_two_significant_digits(exact_step_count))
        cohort = measure_cohort(cases, patient_ids, plan, min_patient_count=self.enforce_min_patient_count())
        return build_record_dict(PreparationReply(cohort=cohort, step_count=step_count))

    def _train_round(self, content: RecordDict) -> RecordDict:
        run_config, trainer = self._load_trainer(content)
        step_range, proximal_mu = _parse_round_config(content, run_config.step_count)
        self._enforce_min_patch_count(len(step_range) * trainer.network.plan.batch_size)
        network = trainer.network
        global_parameters = [parameter.detach().clone() for parameter in network.parameters()]

        def compute_proximal_term() -> Tensor:
            squared_distances = [
                (parameter - global_parameter).square().sum()
                for parameter, global_parameter in zip(network.parameters(), global_parameters, strict=True)
            ]
            return proximal_mu / 2 * torch.stack(squared_distances).sum()

        penalty = compute_proximal_term if proximal_mu else None
        trainer.train(run_config.step_count, SOURCE_TRAINING, step_range=step_range, penalty=penalty)
        weights = get_parameter_arrays(network)
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise TrainingError("Training diverged: the weights are no longer finite, and were not sent.")
        mean_loss = float(self._run_context.loss_histories[-1].losses.mean())
        metrics = {
            EXAMPLE_COUNT_KEY: self._dataset_split.training_fingerprint.patient_count,
            "loss": round_to_two_significant_digits(mean_loss),
        }
        return build_record_dict(None, weights, **metrics)

    def _enforce_min_patch_count(self, patch_count: int) -> None:
        """Reject a short round, because a weight update from few patches reveals much of their content."""
        min_patient_count = self.enforce_min_patient_count()
        if patch_count < 2 * min_patient_count:
            raise PolicyError(
                f"A round would train on only {patch_count} patches, and `min_patients` of {min_patient_count} "
                f"requires {2 * min_patient_count}. Nothing was sent. Ask the coordinator for more --round-steps."
            )

    def _calibrate_batch_norm(self, content: RecordDict) -> RecordDict:
        run_config, trainer = self._load_trainer(content)
        trainer.calibrate_batch_norm(run_config.step_count, SOURCE_TRAINING)
        return build_record_dict(None, get_batch_norm_arrays(trainer.network))

    def _fit_bank(self, content: RecordDict) -> RecordDict:
        run_config, trainer = self._load_trainer(content, include_batch_norm=True)
        cases, patient_ids = self._preprocess_dataset(run_config.plan).get_subset(held_out=False)
        bank = fit_pooled_bank(
            trainer.network, cases, patient_ids, self._run_context, min_patient_count=self.enforce_min_patient_count()
        )
        return build_record_dict(None, bank.to_arrays())

    def _store_model(self, content: RecordDict) -> RecordDict:
        """Validate and store the delivered model, unless it is already stored."""
        model_files = {name: array.tobytes() for name, array in extract_arrays(content).items()}
        expected_names = sorted([*MODEL_FILENAMES, CONTRIBUTORS_FILENAME])
        check_condition(
            sorted(model_files) == expected_names,
            f"got the files {reprlib.repr(sorted(model_files))}, expected {expected_names}",
        )
        contributors = Contributors.from_json(model_files.pop(CONTRIBUTORS_FILENAME))
        check_condition(
            SiteReference.from_card(self._site.card) in contributors.sites,
            f"{CONTRIBUTORS_FILENAME} does not list this site, {self._site.card.name!r}",
        )
        metadata = ValidatedModel.from_files(model_files).metadata
        job_id = compute_model_files_digest(model_files)
        self.model = self._site.models.find_latest_by_job_id(job_id)
        if self.model is None:
            provenance = Provenance("federated", job_id, len(self._dataset_split.training_fingerprint.cases))
            local_files = {CONTRIBUTORS_FILENAME: contributors.to_bytes()}
            local_files |= self._evaluate_model(metadata, model_files, provenance)
            self.model = self._site.models.add_model(model_files | local_files, provenance)
        return build_record_dict()

    def _evaluate_model(
        self, metadata: ModelMetadata, model_files: dict[str, bytes], provenance: Provenance
    ) -> dict[str, bytes]:
        """Score and audit the model on this site's held-out patients, and return the patient record and model page."""
        model = deserialize_model(metadata, model_files)
        dataset = self._preprocess_dataset(metadata.plan)
        case_dice = compute_held_out_dice(model, *dataset.get_subset(held_out=True), self._run_context)
        held_out_dice = aggregate_held_out_dice(case_dice, min_patient_count=1)
        round_losses = [history.losses for history in self._run_context.loss_histories]
        loss_histories = [LossHistory(SOURCE_TRAINING.label, np.concatenate(round_losses))] if round_losses else []
        return {
            PATIENTS_FILENAME: build_patient_record(model, model_files, dataset, self._run_context),
            MODEL_PAGE_FILENAME: render_model_page(metadata, provenance, loss_histories, held_out_dice),
        }

    def _preprocess_dataset(self, plan: Plan) -> PreprocessedDataset:
        if self._preprocessed_dataset is None or self._preprocessed_dataset.plan != plan:
            fingerprint = self._dataset_split.fingerprint
            plan_labels = {structure.name for structure in plan.structures}
            local_labels = set(fingerprint.labels.values())
            check_condition(
                plan_labels == local_labels,
                f"the plan has the labels {sorted(plan_labels)}, expected {sorted(local_labels)}",
            )
            check_condition(
                len(plan.channels) == len(fingerprint.channels),
                f"the plan has {len(plan.channels)} channel(s), expected {len(fingerprint.channels)}",
            )
            self._preprocessed_dataset = self._dataset_split.preprocess(
                plan, self._site.root / "cache", self._run_context.progress
            )
        return self._preprocessed_dataset

    def _load_trainer(
        self, content: RecordDict, *, include_batch_norm: bool = False
    ) -> tuple[FederatedRunConfig, Trainer]:
        """Return the run configuration and a trainer whose network has the request's weights.

        The trainer is cached, so that the optimizer's momentum persists between rounds.
        """
        run_config = _parse_run_config(content)
        if self._cached_trainer is None or self._cached_trainer[0] != run_config:
            cases, _ = self._preprocess_dataset(run_config.plan).get_subset(held_out=False)
            network = self._run_context.device_context.move_module_to_device(Segmenter(run_config.plan))
            member_seed = run_config.seed + zlib.crc32(self._site.card.name.encode())
            run_context = replace(self._run_context, seed=member_seed)
            trainer = Trainer(
                network, cases, run_config.training_config, run_config.variable_location_classes, run_context
            )
            self._cached_trainer = (run_config, trainer)
        network = self._cached_trainer[1].network
        expected_arrays = get_parameter_arrays(network)
        if include_batch_norm:
            expected_arrays |= get_batch_norm_arrays(network)
        arrays = extract_arrays(content)
        validate_arrays(arrays, expected_arrays)
        load_arrays(network, arrays)
        return self._cached_trainer


def _parse_run_config(content: RecordDict) -> FederatedRunConfig:
    run_config = parse_config_record(content, FederatedRunConfig)
    check_condition(
        run_config.preset in PRESETS, f"preset is {reprlib.repr(run_config.preset)}, expected one of {list(PRESETS)}"
    )
    return run_config


def _parse_round_config(content: RecordDict, step_count: int) -> tuple[range, float]:
    """Return a training request's step range and FedProx coefficient, which is 0 for FedAvg."""
    config = content.config_records["config"]
    start = config.get("start")
    stop = config.get("stop")
    proximal_mu = config.get("proximal-mu", 0.0)
    if not (isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= step_count):
        raise ValueError(
            f"start and stop are {reprlib.repr((start, stop))}, "
            f"expected integers with 0 <= start < stop <= {step_count}"
        )
    if not (isinstance(proximal_mu, float) and proximal_mu >= 0):
        raise ValueError(f"proximal-mu is {reprlib.repr(proximal_mu)}, expected a float >= 0")
    return range(start, stop), proximal_mu


def _wrap_handler(handler: Callable[[RecordDict], RecordDict]) -> Callable[[Message, Context], Message]:
    return lambda message, context: Message(handler(message.content), reply_to=message)
