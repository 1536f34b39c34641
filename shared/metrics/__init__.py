"""Segmentation metrics, and the evaluation of predictions against reference labels."""
