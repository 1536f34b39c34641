import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import segbridge
from segbridge.cli.app import app
from segbridge.inspection.comparison import adjust_p_values
from tests.helpers import save_nifti


def compute_closed_bonferroni(p_values):
    """Holm's method is the closure of Bonferroni tests: take the maximum over all intersection hypotheses."""
    indices = range(len(p_values))
    subsets = [subset for size in indices for subset in combinations(indices, size + 1)]
    return [
        max(min(1, len(subset) * min(p_values[member] for member in subset)) for subset in subsets if index in subset)
        for index in indices
    ]


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.01, 0.02]), min_size=1, max_size=7))
def test_holm_correction_equals_closed_bonferroni_testing(p_values):
    assert adjust_p_values(p_values) == pytest.approx(compute_closed_bonferroni(p_values))


@pytest.fixture
def directories(tmp_path):
    """Three directories of predictions and the references. The last case has no reference."""
    for case_index in range(8):
        lengths = {"worse": 5 + case_index, "better": 19, "mixed": (3, 18)[case_index % 2], "labels": 20}
        for name, length in lengths.items():
            label_map = (np.indices((30, 4, 4))[0] < length).astype(np.uint8)
            label_map[:, :2] *= 2
            if (name, case_index) != ("labels", 7):
                save_nifti(tmp_path / name / f"{case_index}.nii", label_map)
    return [tmp_path / name for name in lengths]


def test_all_pairs_are_tested_and_corrected(directories, tmp_path):
    first, *others, references = directories
    comparison = segbridge.compare(first, others, references, plot=tmp_path / "boxes.png")
    assert [(pair.first_index, pair.second_index) for pair in comparison.pairs] == [(0, 1), (0, 2), (1, 2)]
    assert comparison.mean.first == pytest.approx([200 * length / (length + 20) for length in range(5, 12)])
    assert comparison.pairs[2].mean.second == pytest.approx([600 / 23, 3600 / 38] * 3 + [600 / 23])
    assert (comparison.mean.p_value, comparison.mean.adjusted_p_value) == pytest.approx((2 / 2**7, 3 * 2 / 2**7))
    structure_tests = [test for pair in comparison.pairs for test in pair.structures.values()]
    assert len(structure_tests) == 6
    expected_p_values = compute_closed_bonferroni([test.p_value for test in structure_tests])
    assert [test.adjusted_p_value for test in structure_tests] == pytest.approx(expected_p_values)
    assert Image.open(tmp_path / "boxes.png").format == "PNG"


def test_command_takes_any_number_of_directories(directories):
    def run_compare(*arguments):
        return CliRunner().invoke(app, ["analyse", "compare", *map(str, arguments)], catch_exceptions=False).stdout

    result = json.loads(run_compare(*directories, "--against-first", "--json"))
    assert [pair["second_index"] for pair in result["pairs"]] == [1, 2]
    assert result["mean"]["adjusted_p_value"] == pytest.approx(2 * 2 / 2**7)
    assert "0.047" in run_compare(*directories)
    assert "adjusted" not in run_compare(*directories[:2], directories[-1])


@pytest.mark.parametrize("other_count", [0, 100])
def test_directory_count_is_checked_before_any_directory_is_read(other_count):
    with pytest.raises(segbridge.InputError, match="expected 2 to 100"):
        segbridge.compare("missing", ["missing"] * other_count, "missing")
