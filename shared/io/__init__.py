"""Reading scans and labels with their geometry, and writing segmentations."""
