"""Review reasons for clinicians. They describe the contour, because "kidney is unstable" reads as a diagnosis."""

import re

# Each pattern follows the structure's name in a review reason.
_PREDICATES = {
    "is unstable": "changes when the image is slightly altered",
    "differs between networks": "differs between the model's networks",
    "is unusually large": "is larger than expected",
    "is unusually small": "is smaller than expected",
    "lies far from its usual place": "lies far from its expected position",
    "had stray pieces": "had disconnected parts",
    "takes in air": "includes air",
    "has an uncertain outline": "is uncertain",
    "differs from before adaptation": "differs from the unadapted model's",
    "was not found": "is missing",
    "had (?P<amount>[^ ]+ (mL|of its area)) removed by post-processing": r"had \g<amount> removed automatically",
}


def reword_review_reason(reason: str) -> str:
    """Return a reason of `CaseQuality.reasons` as a statement about the contour. An unknown reason is unchanged."""
    if reason == "Nothing was found":
        return "the model made no contour"
    for pattern, predicate in _PREDICATES.items():
        if match := re.fullmatch(f"(?P<name>.+) {pattern}", reason):
            return match.expand(rf"the \g<name> contour {predicate}")
    return reason
