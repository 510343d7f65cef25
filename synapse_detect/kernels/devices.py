"""Choose a device, and fall back on the CPU where a GPU cannot serve."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Concatenate

import numpy as np
import torch
from torch import Tensor

from synapse_detect.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    name = str(name).lower()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    kind, _, number = ("cuda" if name == "auto" else name).partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"--device is {name!r}; choose auto, cpu, cuda or cuda:N")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device is {name}, but torch sees {torch.cuda.device_count()} CUDA GPUs; "
            "use --device cpu, or run `synapse-detect doctor` to learn why"
        )
    gpu = torch.device("cuda", int(number) if number else torch.cuda.current_device())
    if (problem := gpu_problem(gpu)) is None:
        return gpu
    if name != "auto":
        raise UnusableGpu(f"{problem}, or use --device cpu")
    warnings.warn(f"the CPU is used, since {problem}", stacklevel=1)
    return CPU


class UnusableGpu(InputError):
    """torch sees the GPU that was asked for, but cannot compute on it."""


@functools.cache
def gpu_problem(gpu: torch.device) -> str | None:
    """Why torch cannot compute on a GPU that it sees, and the fix."""
    try:
        torch.ones(1, device=gpu).exp().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].removeprefix("CUDA error: ")
        is_too_old = "no kernel image" in cause
        fix = "install a build of torch that supports this card" if is_too_old else "see `nvidia-smi`"
        return f"torch cannot compute on {gpu} ({cause}); {fix}"
    return None


def or_on_cpu[Result](work: Callable[[torch.device], Result], device: torch.device) -> Result:
    """Do `work` on the device, and again on the CPU if a GPU's memory runs out."""
    try:
        return work(device)
    except torch.OutOfMemoryError:
        if device.type == "cpu":
            raise
    # Only here has the traceback let go of its tensors.
    torch.cuda.empty_cache()
    warnings.warn(f"{device} ran out of memory, so the CPU does some of the work", stacklevel=1)
    return work(CPU)


def to_device(window: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.require(window, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def table_on_device[**Arguments, Table: Tensor | tuple[Tensor, ...]](
    make: Callable[Arguments, Table],
) -> Callable[Concatenate[torch.device, Arguments], Table]:
    """Remember a small table, or a tuple of them, on each device. Nobody may change it.

    It is made on the CPU: the copy waits until it is done, so threads on other streams can share it.
    """
    return functools.partial(remembered_table, make)


@functools.lru_cache(2048)
def remembered_table(make: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    with torch.inference_mode(False):  # Training may meet it after detection has.
        table = make(*arguments)
        return table.to(device) if isinstance(table, Tensor) else tuple(part.to(device) for part in table)


@table_on_device
def numbers(*values: float) -> Tensor:
    """In place of `new_tensor`, for which a GPU must first finish all of its work."""
    return torch.tensor(values, dtype=torch.float32)


def to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    """With one wait for the GPU."""
    copies = [tensor.to(CPU, non_blocking=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream(tensors[0].device).synchronize()
    return [tensor.numpy() for tensor in copies]
