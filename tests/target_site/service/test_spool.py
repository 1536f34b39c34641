"""A series must not count as complete merely because the site could not store its remaining instances."""

import time

import numpy as np
import pytest

from benchmarks.service.synthetic_series import generate_series
from target_site.jobs.spool import Spool
from target_site.jobs.store import JobStore

SETTLE_SECONDS = 0.3


def test_write_failure_defers_settling_until_senders_can_resume(tmp_path):
    rng = np.random.default_rng(0)
    rejected_series = generate_series(0, rng).instances
    waiting_series = generate_series(1, rng).instances
    with JobStore(tmp_path) as store:
        spool = Spool(store, SETTLE_SECONDS)
        spool.store_instance(b"", rejected_series[0])
        spool.store_instance(b"", waiting_series[0])
        time.sleep(SETTLE_SECONDS)
        store.execute("PRAGMA query_only = ON")
        with pytest.raises(OSError, match="readonly"):
            spool.store_instance(b"", rejected_series[1])
        assert len(spool.list_settled_series()) == 0
        store.execute("PRAGMA query_only = OFF")
        time.sleep(SETTLE_SECONDS)
        assert len(spool.list_settled_series()) == 1
        spool.store_instance(b"", rejected_series[1])
        time.sleep(SETTLE_SECONDS)
        assert len(spool.list_settled_series()) == 2
