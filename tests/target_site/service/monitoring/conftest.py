"""A target site with stored models, which no test here runs."""

import pytest

from benchmarks.service.synthetic_series import extract_target_site
from protocol.site.directory import Site


@pytest.fixture
def site(tmp_path):
    """A site with three models, of which model 1 is active."""
    return Site.open(extract_target_site(tmp_path))
