"""`federation coordinate`: derive a plan, run the rounds, aggregate the statistics and deliver the model."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
from flwr.app import Message, RecordDict
from pydantic import Field

from protocol.bundle.manifest import SiteReference
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.site.trust import get_trusted_card
from protocol.transport.address import Address
from protocol.transport.federation_server import MAX_MEMBER_COUNT, FederationServicer
from shared.config.cohort import CohortStatistics
from shared.config.options import FederationOptions
from shared.config.validation import check_condition
from shared.errors import InputError, PolicyError, SiteError, lookup_choice
from shared.html.model_page import render_model_page
from shared.mixtures.bank import MixtureBank
from shared.models.format import ModelMetadata, build_bank
from shared.models.model import Model
from shared.models.provenance import Provenance
from shared.models.store import MODEL_PAGE_FILENAME, StoredModel
from shared.networks.segmenter import Segmenter
from shared.runtime.events import emit_event
from shared.runtime.progress import Progress
from shared.storage.atomic import write_atomically
from shared.storage.digests import compute_cache_key
from shared.storage.schemas import StrictSchema
from shared.training.loop import LossHistory
from source_site.federation import aggregation, messages, serialization
from source_site.federation.grid import GrpcGrid
from source_site.federation.messages import DatasetSummary, FederatedRunConfig, PreparationReply
from source_site.federation.rounds import RoundRunner, split_steps_into_rounds
from source_site.federation.weights import get_batch_norm_arrays, get_parameter_arrays, load_arrays, validate_arrays
from source_site.privacy.audit import PATIENTS_FILENAME, PatientRecord, compute_model_files_digest
from source_site.release.approvals import CONTRIBUTORS_FILENAME, Contributors
from source_site.training.model_files import serialize_model
from source_site.training.presets import PRESETS

ReplyT = TypeVar("ReplyT")

_PLANNING_LABEL = "Agreeing on a plan"
_ROUNDS_LABEL = "Federated rounds"
_AGGREGATION_LABEL = "Pooling statistics"


class _CoordinatorState(StrictSchema):
    """The coordinator's progress, checkpointed with the weights after each round."""

    run_config: Annotated[FederatedRunConfig, Field(alias="agreement")]
    cohort: CohortStatistics
    patient_counts: Annotated[tuple[int, ...], Field(alias="patients")]
    min_patient_count: Annotated[int, Field(alias="min_patients")]
    """The maximum over the policies of the coordinator and all members."""
    losses: tuple[float, ...] = ()
    """The members' mean loss in each completed round."""
    model_number: Annotated[int | None, Field(alias="model")] = None
    undelivered_member_indices: Annotated[tuple[int, ...], Field(alias="undelivered")] = ()


@dataclass(frozen=True)
class FederationResult:
    """The federated model and the names of the members that trained it."""

    model: StoredModel
    members: tuple[str, ...]
    undelivered: tuple[str, ...]
    """Members that do not have the model yet, and so cannot approve it. Repeating the command offers it again."""


def coordinate_federation(
    site: Site, listen_address: Address, options: FederationOptions, progress: Progress
) -> FederationResult:
    """Serve at `listen_address` until the model is trained and offered to the members. Resumes from a checkpoint."""
    lookup_choice("preset", options.preset, PRESETS)
    members = [get_trusted_card(site, name, "source") for name in options.members]
    if len(members) > MAX_MEMBER_COUNT:
        raise InputError(f"--member names {len(members)} sites; a federation has at most {MAX_MEMBER_COUNT} members.")
    servicer = FederationServicer(site, members)
    with site.acquire_lock("coordinating"), servicer.run_server(listen_address), closing(servicer):
        grid = GrpcGrid(servicer, timeout_seconds=options.timeout_seconds)
        return _Coordinator(site, members, grid, options, progress).run()


@dataclass(frozen=True)
class _Coordinator:
    site: Site
    members: Sequence[SiteIdentity]
    grid: GrpcGrid
    options: FederationOptions
    progress: Progress

    @property
    def job_id(self) -> str:
        return compute_cache_key([card.fingerprint for card in self.members], self.options.training_options)

    @property
    def checkpoint_path(self) -> Path:
        return self.site.root / "work" / f"federation-{self.job_id}"

    def run(self) -> FederationResult:
        state, weights = self._load_checkpoint() if self.checkpoint_path.exists() else self._initialize_run()
        round_runner = RoundRunner(self.grid, state.run_config, state.patient_counts, self.options)
        step_ranges = split_steps_into_rounds(state.run_config.step_count, self.options.steps_per_round)
        for round_index in range(len(state.losses), len(step_ranges)):
            self.progress(_ROUNDS_LABEL, round_index, len(step_ranges))
            weights, loss = round_runner.run_round(round_index + 1, step_ranges[round_index], weights)
            state = self._save_checkpoint(state, weights, losses=(*state.losses, loss))
        self.progress(_ROUNDS_LABEL, len(step_ranges), len(step_ranges))

        if state.model_number is None:
            model_number = self._store_model(state, weights).number
            all_indices = tuple(self.grid.get_node_ids())
            state = self._save_checkpoint(state, {}, model_number=model_number, undelivered_member_indices=all_indices)
        stored_model = self.site.models.get_model(state.model_number)
        undelivered_indices = self._deliver_model(stored_model, state.undelivered_member_indices)
        if undelivered_indices:
            self._save_checkpoint(state, {}, undelivered_member_indices=undelivered_indices)
        else:
            self.checkpoint_path.unlink()
        undelivered_names = tuple(self.options.members[index] for index in undelivered_indices)
        return FederationResult(stored_model, self.options.members, undelivered_names)

    def _initialize_run(self) -> tuple[_CoordinatorState, serialization.Arrays]:
        """Agree on a plan with all members, and return the initial state and weights."""
        options = self.options
        self.progress(_PLANNING_LABEL, 0, 2)
        summaries = self._request_summaries()
        plan = aggregation.derive_federated_plan(
            summaries, PRESETS[options.preset], options.size, options.dimension_count
        )
        run_config = FederatedRunConfig(
            plan=plan, preset=options.preset, seed=options.seed, member_count=len(self.members)
        )
        patient_counts = tuple(summary.patient_count for summary in summaries.values())
        min_patient_count = max(
            self.site.read_settings().policy.min_patient_count,
            *(summary.min_patient_count for summary in summaries.values()),
        )
        if sum(patient_counts) < min_patient_count:
            raise PolicyError(
                f"The members have {sum(patient_counts)} patients in total, and the strictest `min_patients` "
                f"is {min_patient_count}. Add patients, or have the policy changed."
            )

        self.progress(_PLANNING_LABEL, 1, 2)
        replies = self._request_preparation(run_config)
        self.progress(_PLANNING_LABEL, 2, 2)
        cohort = aggregation.aggregate_cohort_statistics(
            [reply.cohort for reply in replies], min_patient_count=min_patient_count
        )
        step_count = options.step_count or max(reply.step_count for reply in replies)
        state = _CoordinatorState(
            run_config=FederatedRunConfig(
                plan=plan,
                preset=options.preset,
                seed=options.seed,
                step_count=step_count,
                variable_location_classes=cohort.variable_location_classes,
                member_count=len(self.members),
            ),
            cohort=cohort,
            patient_counts=patient_counts,
            min_patient_count=min_patient_count,
        )
        append_audit_event(self.site, "federation-started", members=", ".join(options.members), steps=step_count)
        return state, get_parameter_arrays(Segmenter(plan, seed=options.seed))

    def _request_summaries(self) -> dict[str, DatasetSummary]:
        """Return every member's dataset summary by member name, in member order."""
        summaries = self._request_replies(
            messages.FINGERPRINT,
            serialization.build_record_dict(),
            lambda content: serialization.parse_config_record(content, DatasetSummary),
            quorum=len(self.members),
        )
        return {self.options.members[index]: summary for index, summary in summaries.items()}

    def _request_preparation(self, run_config: FederatedRunConfig) -> list[PreparationReply]:
        """Have every member preprocess its dataset for the plan."""
        expected_count = len(run_config.plan.structures)

        def parse_reply(content: RecordDict) -> PreparationReply:
            reply = serialization.parse_config_record(content, PreparationReply)
            structure_count = len(reply.cohort.structures)
            check_condition(
                structure_count == expected_count, f"cohort has {structure_count} structures, expected {expected_count}"
            )
            return reply

        request = serialization.build_record_dict(run_config)
        return list(self._request_replies(messages.PREPARE, request, parse_reply, quorum=len(self.members)).values())

    def _store_model(self, state: _CoordinatorState, weights: serialization.Arrays) -> StoredModel:
        """Complete the final weights with aggregated batch-norm statistics and a mixture bank, and store them."""
        run_config = state.run_config
        network = Segmenter(run_config.plan)
        self.progress(_AGGREGATION_LABEL, 0, 2)
        weights = {**weights, **self._aggregate_batch_norm(state, weights, get_batch_norm_arrays(network))}
        load_arrays(network, weights)
        self.progress(_AGGREGATION_LABEL, 1, 2)
        bank = self._aggregate_banks(state, weights)
        self.progress(_AGGREGATION_LABEL, 2, 2)

        metadata = ModelMetadata(
            plan=run_config.plan,
            cohort=state.cohort,
            preset=run_config.preset,
            step_count=run_config.step_count,
            bank_kind="pooled",
        )
        model_files = serialize_model(Model(network, state.cohort, bank), metadata)
        provenance = Provenance("federated", self.job_id)
        contributors = Contributors(sites=tuple(map(SiteReference.from_card, self.members)))
        patient_record = PatientRecord(model_files_digest=compute_model_files_digest(model_files), patients=())
        loss_history = LossHistory(_ROUNDS_LABEL, np.array(state.losses))
        local_files = {
            CONTRIBUTORS_FILENAME: contributors.to_bytes(),
            PATIENTS_FILENAME: patient_record.to_bytes(),
            MODEL_PAGE_FILENAME: render_model_page(metadata, provenance, [loss_history]),
        }
        return self.site.models.add_model(model_files | local_files, provenance)

    def _aggregate_batch_norm(
        self, state: _CoordinatorState, weights: serialization.Arrays, expected_arrays: serialization.Arrays
    ) -> serialization.Arrays:
        def parse_reply(content: RecordDict) -> serialization.Arrays:
            arrays = serialization.extract_arrays(content)
            validate_arrays(arrays, expected_arrays)
            return arrays

        request = serialization.build_record_dict(state.run_config, weights)
        replies = self._request_replies(messages.CALIBRATE, request, parse_reply, quorum=self.options.quorum)
        patient_counts = [state.patient_counts[index] for index in replies]
        return aggregation.aggregate_batch_norm_statistics(list(replies.values()), patient_counts)

    def _aggregate_banks(self, state: _CoordinatorState, weights: serialization.Arrays) -> MixtureBank:
        plan = state.run_config.plan

        def parse_reply(content: RecordDict) -> MixtureBank:
            member_bank = build_bank(serialization.extract_arrays(content), plan)
            component_count = member_bank.weights.shape[1]
            check_condition(
                component_count == plan.class_count,
                f"bank has {component_count} components per mixture, expected {plan.class_count}",
            )
            min_count = member_bank.patient_counts.min()
            check_condition(min_count >= 0, f"bank has a patient count of {min_count}, expected >= 0")
            return member_bank

        request = serialization.build_record_dict(state.run_config, weights)
        replies = self._request_replies(messages.BANK, request, parse_reply, quorum=self.options.quorum)
        bank = aggregation.aggregate_mixture_banks(list(replies.values()), min_patient_count=state.min_patient_count)
        if not len(bank.positions):
            raise PolicyError(
                f"No component of the bank pools the {state.min_patient_count} patients that the strictest "
                "`min_patients` requires. Add patients, or have the policy changed."
            )
        return bank

    def _deliver_model(self, stored_model: StoredModel, member_indices: Sequence[int]) -> tuple[int, ...]:
        """Send the model to `member_indices`, and return the indices of those that did not acknowledge it."""
        contributors_json = (stored_model.folder / CONTRIBUTORS_FILENAME).read_bytes()
        files = stored_model.read_files() | {CONTRIBUTORS_FILENAME: contributors_json}
        request = serialization.build_record_dict(
            arrays={name: np.frombuffer(data, np.uint8) for name, data in files.items()}
        )
        member_names = ", ".join(self.members[index].name for index in member_indices)
        append_audit_event(self.site, "federation-offered", model=stored_model.number, members=member_names)
        replies = self._request_replies(
            messages.DELIVER, request, lambda _: None, quorum=1, member_indices=member_indices
        )
        undelivered_indices = tuple(sorted(set(member_indices) - replies.keys()))
        for index in undelivered_indices:
            emit_event("model-undelivered", logging.WARNING, member=self.members[index].name)
        return undelivered_indices

    def _request_replies(
        self,
        kind: str,
        content: RecordDict,
        parse_reply: Callable[[RecordDict], ReplyT],
        *,
        quorum: int,
        member_indices: Iterable[int] = (),
    ) -> dict[int, ReplyT]:
        """Send `content` to `member_indices` (by default, all), and return the valid replies by member index."""
        requests = [Message(content, index, kind) for index in member_indices or self.grid.get_node_ids()]
        return self.grid.request_with_quorum(requests, lambda reply: parse_reply(reply.content), quorum=quorum)

    def _save_checkpoint(
        self, state: _CoordinatorState, weights: serialization.Arrays, **changes: object
    ) -> _CoordinatorState:
        """Apply `changes` to `state`, write it with `weights`, and return the updated state."""
        state = state.model_copy(update=changes)
        data = serialization.encode_message("state", serialization.build_record_dict(state, weights))
        write_atomically(self.checkpoint_path, data, private=True)
        return state

    def _load_checkpoint(self) -> tuple[_CoordinatorState, serialization.Arrays]:
        try:
            _, content = serialization.decode_message(self.checkpoint_path.read_bytes())
            state = serialization.parse_config_record(content, _CoordinatorState)
        except ValueError as error:
            raise SiteError(f"{self.checkpoint_path} is damaged. Remove it to start the federation again.") from error
        emit_event("resumed", rounds_done=len(state.losses))
        return state, serialization.extract_arrays(content)
