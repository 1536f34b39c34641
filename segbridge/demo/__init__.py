"""A demonstration of both sites as separate processes on one machine, and its synthetic phantoms."""
