"""Approval, signing and serving of releases."""
