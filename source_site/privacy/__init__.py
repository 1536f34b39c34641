"""The privacy checks before a release: membership inference attacks, their audit and the site policy."""
