"""Segmentation networks for 2D and 3D, and their registry."""
