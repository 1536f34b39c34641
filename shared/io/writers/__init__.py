"""Output formats for segmentations: one writer for each value of `--format`."""
