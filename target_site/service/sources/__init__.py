"""The routes by which scans reach the service."""
