"""Gaussian mixtures of a network's latent features."""
