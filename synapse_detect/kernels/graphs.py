"""Replay work as a CUDA graph: one launch in place of a thousand small ones."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

# torch keeps the state of a capture in its default generator, which all threads share.
_capturing = threading.RLock()


class Replayed:
    """Calls a function of tensors that keep their shapes. It must not wait for the GPU or draw at random.

    The first call is a plain one, in which the libraries set themselves up. A result lasts until the next.
    """

    def __init__(self, work: Callable[..., Tensor]) -> None:
        self._work = work
        self._inputs: list[Tensor] = []
        self._recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not can_record(inputs[0].device):
            return self._work(*inputs)
        if not self._inputs:
            self._inputs = [part.clone() for part in inputs]
            return self._work(*inputs)
        for kept, part in zip(self._inputs, inputs, strict=True):
            kept.copy_(part)
        graph, result = self._recorded = self._recorded or self._record()
        with _capturing:
            graph.replay()
        return result

    def __del__(self) -> None:
        with _capturing:
            self._recorded = None

    def _record(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which stops the whole GPU while other threads are at work.
        with _capturing:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return graph, self._work(*self._inputs)
            finally:
                graph.capture_end()


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)
