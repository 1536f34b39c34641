"""Communication between the processes that `torchrun` started for one command."""

import atexit
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from shared.runtime.gpu_probe import ProbeResult

Value = TypeVar("Value")

_COLLECTIVE_TIMEOUT = timedelta(days=1)  # Processes wait while the main one preprocesses or fits the bank.


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in its process group. The default describes a single process without torchrun."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def join_process_group(cls, probe: ProbeResult) -> tuple["DistributedContext", list[ProbeResult]]:
        """Join the process group. Return it, and every process's GPU `probe` by rank."""
        if not distributed.is_torchelastic_launched():
            return cls(), [probe]
        if not distributed.is_initialized():
            probes = _initialize_process_group(probe)
            return cls(distributed.get_rank(), distributed.get_world_size()), probes
        if probe.index is not None:  # A caller's NCCL group gathers objects on the current device.
            torch.cuda.set_device(probe.index)
        context = cls(distributed.get_rank(), distributed.get_world_size())
        return context, context.all_gather(probe)

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which writes the site's files."""
        return self.rank == 0

    def run_on_main_process(self, function: Callable[[], Value]) -> Value:
        """Call `function` on the main process only, and return its result on every process."""
        result: list[Any] = [function() if self.is_main_process else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(result)
        return result[0]

    def all_gather(self, value: Value) -> list[Value]:
        """Return every process's `value`, by rank. This also acts as a barrier."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def enter_on_main_process(self, resource: AbstractContextManager[object]) -> Iterator[None]:
        """Hold `resource` on the main process from before any process enters the block until all have left it."""
        with resource if self.is_main_process else nullcontext():
            self.all_gather(None)
            yield
            self.all_gather(None)


def get_local_rank() -> int | None:
    """Return this process's index on its machine if torchrun started several processes, and otherwise None."""
    if distributed.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        return int(os.environ["LOCAL_RANK"])
    return None


def _initialize_process_group(probe: ProbeResult) -> list[ProbeResult]:
    """Exchange the probes through the rendezvous store first, since all processes must choose the same backend."""
    # DDP would import this later, when its default arguments capture the group. The group's threads would
    # then outlive `destroy_process_group`, and one that wakes as Python exits aborts the process.
    import torch.distributed.nn  # noqa: F401

    store, rank, world_size = next(distributed.rendezvous("env://", timeout=_COLLECTIVE_TIMEOUT))
    store = distributed.PrefixStore(f"segbridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    store.set(f"probe/{rank}", json.dumps(astuple(probe)))
    records = (json.loads(store.get(f"probe/{peer}")) for peer in range(world_size))
    probes = [ProbeResult(index, tuple(errors), is_gpu_present) for index, errors, is_gpu_present in records]
    backend = "cpu:gloo,cuda:nccl" if all(result.index is not None for result in probes) else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_COLLECTIVE_TIMEOUT)
    atexit.register(distributed.destroy_process_group)
    return probes
