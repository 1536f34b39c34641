"""Results that the report's tests share."""

import shutil

import numpy as np
import pytest

from tests.conftest import Sites
from tests.helpers import save_nifti
from tests.target_site.report.helpers import INJECTION_NAME, Results


@pytest.fixture(scope="session")
def original_results(original_sites, ct_data, mr_data, session_directory_factory):
    """An adapted target and its results: three valid cases, one with markup in its name, and one of noise."""

    def write_results(root):
        sites = Sites(shutil.copytree(original_sites.root, root / "sites"))
        sites.target.fetch(sites.source.release(to="south", approved_by="<!--<script>", limits="</script><i>").path)
        sites.target.adapt(mr_data, method="bn", steps=3)
        for index, name in enumerate((INJECTION_NAME, "b10", "b9")):
            for kind, file in (("images", f"PLANTED-ID-0{index}_0000"), ("labels", f"PLANTED-ID-0{index}")):
                (root / kind).mkdir(exist_ok=True)
                shutil.copy(ct_data / f"{kind}Tr/{file}.nii.gz", root / f"{kind}/{name}.nii.gz")
        noise = np.random.default_rng(0).normal(size=(40, 32, 14)).astype(np.float32)
        save_nifti(root / "images/noise.nii.gz", noise, np.diag([7.5, 7.5, 14, 1]))
        sites.target.predict(root / "images", root / "out")

    return Results(session_directory_factory("report", write_results))


@pytest.fixture
def results(original_results, tmp_path):
    """A writable copy, whose files the site has registered at their new location."""
    results = Results(shutil.copytree(original_results.root, tmp_path / "results"))
    results.refresh_report()
    return results


@pytest.fixture
def output_directory(results):
    return results.output_directory
