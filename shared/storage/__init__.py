"""Atomic writes, digests, and the schemas and keys of stored documents."""
