"""Label sources, and their rasterization on the grid of a scan."""
