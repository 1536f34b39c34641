"""Patch sampling, losses, optimizers and the training loop."""
