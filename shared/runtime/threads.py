"""Thread counts that respect a container's CPU quota. OpenMP, BLAS and ITK see only the host's cores."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_OPENBLAS_MAX_THREADS = 64


def get_thread_count() -> int:
    """Return `OMP_NUM_THREADS` if it is set, and otherwise the CPUs that affinity and the cgroup quota allow."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    affinity_count = _count_affinity_cpus()
    return min(affinity_count, read_cpu_quota() or affinity_count)


def read_cpu_quota() -> int | None:
    """Return the smallest CPU quota of this process's cgroup and its ancestors, rounded up, or None."""
    try:
        memberships = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return None
    quotas = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount = _CGROUP_ROOT
            filenames = ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount = _CGROUP_ROOT / "cpu"
            filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            # A container mounts only its own subtree, so a path can be absent. "max" and -1 mean no quota.
            with suppress(OSError, ValueError):
                text = " ".join((mount / ancestor / name).read_text() for name in filenames)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def limit_thread_pools() -> None:
    """Limit the default size of native thread pools to `get_thread_count()`. A caller's own setting is kept."""
    thread_count = get_thread_count()
    if thread_count < (os.cpu_count() or 1):
        os.environ.setdefault("ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", str(thread_count))
    if "OMP_NUM_THREADS" not in os.environ and thread_count < _count_affinity_cpus():
        os.environ["OMP_NUM_THREADS"] = str(thread_count)  # torch, OpenBLAS and scikit-learn read it when they load.
        _limit_loaded_pools(thread_count)


def _limit_loaded_pools(thread_count: int) -> None:
    """No library records whether its count was set, so one thread per logical or physical core counts as unset."""
    from threadpoolctl import ThreadpoolController

    logical_count = _count_affinity_cpus()
    default_counts = {logical_count, logical_count // 2, min(logical_count, _OPENBLAS_MAX_THREADS)}
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        if pool.num_threads > thread_count and pool.num_threads in default_counts:
            pool.set_num_threads(thread_count)
    if torch := sys.modules.get("torch"):
        default_counts.add(torch.get_num_interop_threads())  # Defaults to the number of physical cores.
        if torch.get_num_threads() > thread_count and torch.get_num_threads() in default_counts:
            torch.set_num_threads(thread_count)


def _count_affinity_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
