"""The routes by which results leave the service."""
