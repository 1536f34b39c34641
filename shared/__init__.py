"""What both sites need: scans, the plan, networks, training, inference and metrics."""
