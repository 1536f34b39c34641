"""Thread counts under cgroup files that the tests write."""

import json
import os
import subprocess
import sys

import pytest

from shared.runtime import threads


def write_cgroup(root, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "3200000 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        ("2:cpu,cpuacct:/docker/a\n0::/", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_thread_count_follows_quota_affinity_and_environment(tmp_path, monkeypatch, membership, files, expected):
    write_cgroup(tmp_path, membership, files)
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads.get_thread_count() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "7,1")
    assert threads.get_thread_count() == 7


SCRIPT = """
import json, pathlib, sys
from shared.runtime import threads
threads._CGROUP_ROOT = pathlib.Path(sys.argv[1])
threads._CGROUP_MEMBERSHIP = threads._CGROUP_ROOT / "membership"
{setup}
import segbridge
import SimpleITK, threadpoolctl, torch
counts = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
counts.append(SimpleITK.ProcessObject.GetGlobalDefaultNumberOfThreads())
print(json.dumps([torch.get_num_threads(), max(counts)]))
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs more CPUs than the quota")
@pytest.mark.parametrize(
    ("setup", "expected"), [("", 1), ("import torch", 1), ("import torch; torch.set_num_threads(37)", 37)]
)
def test_native_thread_pools_follow_quota_unless_caller_set_them(tmp_path, setup, expected):
    write_cgroup(tmp_path, "0::/", {"cpu.max": "100000 100000"})
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(setup=setup), tmp_path], env=environment)
    assert json.loads(output) == [expected, 1]
