"""Dataset discovery: pairing images with labels, mapping label values, and reading cases."""
