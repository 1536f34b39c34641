"""A site's directory, settings, keys, trusted cards and audit log."""
