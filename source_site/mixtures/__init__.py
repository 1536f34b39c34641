"""Fitting the bank of position-aware Gaussian mixtures to the latent features of the source cohort."""
