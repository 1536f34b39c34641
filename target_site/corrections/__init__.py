"""Readers' decisions and corrected masks, and the accuracy that they verify. Nothing here leaves the site."""
