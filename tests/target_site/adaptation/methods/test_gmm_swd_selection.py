"""The selection that guards `gmm-swd`, when the auxiliary networks are untrained."""

from dataclasses import replace

import pytest

from shared.datasets.discovery import find_images
from shared.models.loading import load_model
from shared.models.provenance import Provenance
from shared.networks.segmenter import Segmenter
from shared.preprocessing.cache import preprocess_cases
from shared.runtime.progress import ignore_progress
from shared.training.loop import RunContext
from target_site.adaptation.methods import gmm_swd
from target_site.adaptation.task import Task
from tests.helpers import CPU_FLOAT32_CONTEXT


def remove_structures(network, first_class_index):
    """Return a copy of `network` that never predicts the classes from `first_class_index` on."""
    network = network.copy().eval()
    network.classifier.bias.data[first_class_index:] = -1000
    return network


@pytest.fixture
def task(original_sites, ct_data, tmp_path):
    model = load_model(original_sites.source.models()[0])
    cases = preprocess_cases(find_images(ct_data).cases[:3], model.plan, tmp_path / "cache", ignore_progress)
    return Task(model, cases, RunContext(CPU_FLOAT32_CONTEXT, tmp_path))


def run_selection(monkeypatch, task, *, primary, auxiliary, aligned):
    monkeypatch.setattr(gmm_swd, "align", lambda task, settings: aligned)
    source = replace(task.source, network=primary, auxiliary_networks=(auxiliary,))
    return Provenance("gmm-swd", "", candidates=gmm_swd.adapt(replace(task, source=source)).candidates)


def get_selected_names(provenance):
    return [candidate.name for candidate in provenance.candidates if candidate.is_selected]


def test_weak_auxiliary_network_gives_no_warning_and_no_worse_model(task, monkeypatch):
    network = task.source.network
    for auxiliary in (remove_structures(network, 1), remove_structures(network, 2)):
        aligned = remove_structures(network, 1)
        provenance = run_selection(monkeypatch, task, primary=network, auxiliary=auxiliary, aligned=aligned)
        assert provenance.is_plausible
        assert get_selected_names(provenance) == ["none"]


def test_weak_auxiliary_network_does_not_reject_an_improvement(task, monkeypatch):
    network = task.source.network
    networks = {"primary": remove_structures(network, 4), "auxiliary": remove_structures(network, 1)}
    provenance = run_selection(monkeypatch, task, aligned=network, **networks)
    assert provenance.is_plausible
    assert get_selected_names(provenance) == ["gmm-swd"]


def test_implausible_primary_network_still_gives_the_warning(task, monkeypatch):
    untrained = remove_structures(Segmenter(task.source.plan), 1)
    provenance = run_selection(monkeypatch, task, primary=untrained, auxiliary=untrained, aligned=task.source.network)
    assert not provenance.is_plausible
    assert get_selected_names(provenance) == ["none"]
