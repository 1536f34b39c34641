"""A training step as a CUDA graph, which launches the step's many small kernels with one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

EAGER_STEP_COUNT = 3  # These create the optimizer states and let cuDNN select kernels, which a graph cannot capture.


class CudaGraphStep:
    """Runs `step` eagerly `EAGER_STEP_COUNT` times, then captures it, and replays it on each later call's inputs."""

    def __init__(self, step: Callable[..., Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._step = step
        self._parameter_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._graph = torch.cuda.CUDAGraph()
        self._stream = torch.cuda.Stream()
        self._call_count = 0
        self._learning_rates = torch.zeros(len(self._parameter_groups), device="cuda").unbind()

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Run one step and return its loss. The next replay overwrites the returned tensor."""
        self._call_count += 1
        if self._call_count <= EAGER_STEP_COUNT:
            return self._run_eager_step(inputs)
        if self._call_count == EAGER_STEP_COUNT + 1:
            self._capture_graph(inputs)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        for learning_rate, group in zip(self._learning_rates, self._parameter_groups, strict=True):
            learning_rate.fill_(group["lr"])
        self._graph.replay()
        return self._static_loss

    def _run_eager_step(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run on the capture stream, as torch's documentation requires of warm-up steps."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture_graph(self, inputs: Sequence[Tensor]) -> None:
        self._static_inputs = [tensor.clone() for tensor in inputs]
        original_groups = [dict(group) for group in self._parameter_groups]
        for learning_rate, group in zip(self._learning_rates, self._parameter_groups, strict=True):
            group.update(lr=learning_rate, capturable=True)  # A Python float would be captured as a constant.
        try:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._static_loss = self._step(*self._static_inputs)
        finally:
            for group, original_group in zip(self._parameter_groups, original_groups, strict=True):
                group.update(original_group)
