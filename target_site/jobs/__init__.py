"""The job store: one SQLite database that records each input, job, output and delivery of a site."""
