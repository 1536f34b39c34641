"""Review reasons are reworded as statements about the contour."""

import pytest

from target_site.quality.clinical_wording import reword_review_reason


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("left kidney is unusually large", "the left kidney contour is larger than expected"),
        (r"a\1 was not found", r"the a\1 contour is missing"),
        ("spleen had 12 mL removed by post-processing", "the spleen contour had 12 mL removed automatically"),
        ("Nothing was found", "the model made no contour"),
    ],
)
def test_reason_describes_the_contour(reason, expected):
    assert reword_review_reason(reason) == expected
