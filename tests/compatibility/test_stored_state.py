"""Federated models, approvals, service state and interrupted runs of released versions open and continue."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import segbridge
from segbridge.cli.app import app
from shared.models.format import ModelMetadata
from shared.networks.shapes import compute_weight_shapes
from tests.compatibility import archive
from tests.helpers import hash_directory, read_voxels

ARCHIVE_PATHS = sorted((Path(__file__).parents[1] / "stored/state").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVE_PATHS, ids=lambda path: path.name)
def stored_sites(request, tmp_path, monkeypatch):
    """The archive's sites by name. The working directory is the archive's root."""
    monkeypatch.chdir(tmp_path)
    return archive.extract_archive(request.param, Path())


@pytest.fixture
def expected(stored_sites):
    """The digests, seeds and JSON output of the released version."""
    return json.loads(Path("expected.json").read_text())


def assert_contains(actual, expected):
    """Assert that two JSON values are equal, except that objects in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_federated_model_is_released_with_stored_approvals(stored_sites):
    hub = stored_sites["hub"]
    with pytest.raises(segbridge.PolicyError, match="approval of south"):
        hub.release(to="east", approved_by="chair", approvals=["north-to-east.json"])
    release = hub.release(to="east", approved_by="chair", approvals=["north-to-east.json", "south-to-east.json"])
    approver_names = [approval.approver_name for approval in release.terms.approvals]
    assert approver_names == ["chair", "north officer", "south officer"]
    assert stored_sites["east"].fetch(release.path).model.read_metadata().cohort.patient_count == 20
    new_entry, stored_entry = [entry for entry in hub.log().entries if entry.event == "released"][::-2]
    assert new_entry.details.keys() >= stored_entry.details.keys()


def test_member_approves_stored_federated_model(stored_sites):
    approval = stored_sites["north"].approve(to="east/card.json", approved_by="deputy", model=1, out="new.json")
    release = stored_sites["hub"].release(
        to="east", approved_by="chair", approvals=[approval.path, "south-to-east.json"]
    )
    assert release.terms.approvals[1].approver_name == "deputy"


def test_json_output_keeps_released_keys_and_values(expected):
    for command_line, expected_output in expected["json"].items():
        result = CliRunner().invoke(app, [*command_line.split(), "--json"])
        assert_contains(json.loads(result.stdout), expected_output)


def test_selected_model_predicts_as_released_and_recognizes_its_outputs(stored_sites):
    target = stored_sites["east"]
    assert target.model_in_use().number == 2
    released_label_maps = {path: read_voxels(path) for path in Path("predictions").glob("*.nii.gz")}
    assert len(released_label_maps) == 2
    assert not target.predict("inbox", "predictions", device="cpu").problems
    assert not Path("predictions/earlier").exists()
    target.predict("inbox", "new-predictions", device="cpu")
    for path, label_map in released_label_maps.items():
        assert label_map.any()
        assert (read_voxels(Path("new-predictions", path.name)) == label_map).mean() > 0.99


def test_repeated_commands_recognize_finished_work(stored_sites, expected):
    assert stored_sites["north"].train("data", **archive.TRAINING_ARGUMENTS).number == 2
    arguments = archive.ADAPTATION_ARGUMENTS["ddfp"]
    assert stored_sites["east"].adapt("inbox", method="ddfp", device="cpu", **arguments).number == 4
    assert sorted(path.name for path in Path("east/cache").iterdir()) == expected["cache"]


def test_auto_adapts_a_stored_model_anew_and_leaves_it_uncalibrated(stored_sites):
    target = stored_sites["east"]
    stored_job_ids = {model.provenance.job_id for model in target.models()}
    model = target.adapt("inbox", method="auto", device="cpu", **archive.ADAPTATION_ARGUMENTS["auto"])
    assert model.provenance.job_id not in stored_job_ids
    assert model.provenance.candidates[1].p_value is not None
    assert {quality.expected_dice for quality in target.predict("inbox", "new results").quality.values()} == {None}


@pytest.mark.parametrize("method", [method for method in archive.ADAPTATION_ARGUMENTS if method != "auto"])
def test_adaptation_keeps_released_job_id_seeds_and_checkpoint_paths(stored_sites, expected, method):
    target = stored_sites["east"]
    (stored,) = (model.provenance for model in target.models() if model.provenance.method == method)
    Path("east/models/in-use.json").unlink()
    for adapted_model in target.models()[1:]:
        shutil.rmtree(adapted_model.folder)
    with archive.record_run(Path("east")) as (progress, run):
        model = target.adapt(
            "inbox", method=method, device="cpu", progress=progress, **archive.ADAPTATION_ARGUMENTS[method]
        )
    assert model.provenance.job_id == stored.job_id
    assert model.provenance.settings == stored.settings
    assert run == expected["runs"][method]


def test_training_keeps_released_job_ids_seeds_and_checkpoint_paths(stored_sites, expected):
    source = stored_sites["north"]
    stored = source.models()[-1].provenance
    shutil.rmtree("north/models/0002")
    with archive.record_run(Path("north")) as (progress, run):
        model = source.train("data", progress=progress, **archive.TRAINING_ARGUMENTS)
    assert model.provenance == stored
    assert run == expected["runs"]["train"]


def test_interrupted_training_resumes_from_stored_checkpoint(stored_sites):
    with archive.record_run(Path("south")) as (_, run):
        stored_sites["south"].train("data", **archive.TRAINING_ARGUMENTS)
    seeds = [json.loads(seed) for seed in run["seeds"]]
    assert sorted(step for _, key, step in seeds if key == zlib.crc32(b"Training torch")) == [2, 3]
    assert not list(Path("south/work").iterdir())


def test_interrupted_federation_resumes_from_stored_checkpoint(stored_sites, events):
    archive.pair_with_hub(stored_sites)
    result = archive.run_federation(stored_sites, **archive.RESUMED_FEDERATION_ARGUMENTS)
    assert events("resumed") == [{"rounds_done": 1}]
    assert stored_sites["north"].model_in_use().read_files() == result.model.read_files()
    assert not list(Path("hub/work").iterdir())


def test_service_processes_only_new_scans(stored_sites, events):
    archive.pair_with_hub(stored_sites)
    models = hash_directory(Path("west/models"))
    shutil.copy("data/images/5.nii.gz", "inbox")
    archive.run_service_iteration(stored_sites)
    assert [event["model"] for event in events("segmented")] == [2]
    assert sorted(path.name for path in Path("outbox").glob("*.nii.gz")) == ["0.nii.gz", "1.nii.gz", "5.nii.gz"]
    assert not events("fetching-failed")
    assert not events("adapting")
    assert hash_directory(Path("west/models")) == models
    assert not Path("outbox/earlier").exists()


@pytest.mark.usefixtures("stored_sites")
@pytest.mark.parametrize("kind", ["classic-unet", "deeplab-resnet50", "deeplab-vgg16"])
def test_paper_network_loads_released_tensor_keys_and_gives_released_logits(kind):
    directory = Path("networks", kind)
    plan = ModelMetadata.from_json((directory / "model.json").read_bytes()).plan
    shapes = {key: tuple(shape) for key, shape in json.loads((directory / "shapes.json").read_text()).items()}
    assert compute_weight_shapes(plan) == shapes
    expected_logits = np.load(directory / "logits.npy")
    tolerance = 0.01 * expected_logits.std()
    np.testing.assert_allclose(archive.compute_reference_logits(plan, shapes), expected_logits, rtol=0, atol=tolerance)
