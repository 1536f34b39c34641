"""Label-free quality scores of segmentations, and the reasons to review a case."""
