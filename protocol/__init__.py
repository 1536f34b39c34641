"""The protocol between hospitals: site identities, the signed bundle and its transport."""
