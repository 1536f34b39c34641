"""Intensity and copy-paste augmentation of training patches."""
