"""Devices, process groups, threads, progress reporting and events."""
