"""`target serve`: a long-running service that fetches releases, adapts them and segments an inbox."""
