"""Accuracy, privacy and performance benchmarks. Run each from the repository root: `python -m benchmarks.NAME`."""
