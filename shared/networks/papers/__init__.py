"""The networks of the DDFP and 3D-SFUDA papers."""
