"""A pretend GPU: tensors that lie in host memory, but say that they are on CUDA and obey its rules.

It finds tensors on the wrong device, counts what crosses between the two, and runs the networks in float16.
It knows nothing of streams, of CUDA's own kernels or of speed.
"""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from synapse_detect import kernels
from synapse_detect.kernels import devices, knn, pools
from synapse_detect.model import network
from synapse_detect.stages import clefts, focus, orient

GPU = torch.device("cuda", 0)
# These need a value or a size from the GPU, so the host waits for it.
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def placed(result, on_gpu):
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            leaf.untyped_storage().is_on_gpu = on_gpu
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts, self._lock = Counter(), threading.Lock()

    def count(self, **amounts):
        with self._lock:
            self.counts.update(amounts)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = any(map(is_on_gpu, tensors))
        if on_gpu and name == "__get__" and func.__self__.__name__ in ("device", "is_cuda"):
            return GPU if func.__self__.__name__ == "device" else True
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            return self._move(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)
        assert not (on_gpu and name in ("numpy", "__array__")), "NumPy cannot read a tensor on the GPU"

        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            indices = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)]
            self.count(waits=any(index.dtype == torch.bool for index in indices))
            tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor))]
        mixed = on_gpu and any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors)
        assert not mixed or name == "copy_", f"{name} got tensors of two devices"
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if kwargs.get("generator") is not None:
            assert (kwargs["generator"].device.type == "cuda") == on_gpu, f"{name} got the wrong generator"
        self.count(waits=on_gpu and name in WAITS)
        result = func(*args, **kwargs)
        return placed(result, True) if on_gpu and name != "copy_" else result

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = on_gpu != is_on_gpu(tensor)
        if crosses:
            self.count(**{"bytes_up" if on_gpu else "bytes_down": tensor.nbytes}, waits=not on_gpu)
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format
        )
        return placed(moved, on_gpu)


@pytest.fixture
def gpu(monkeypatch):
    """Makes `device="cuda"` work, in every thread. Its `counts` are `waits`, `bytes_up` and `bytes_down`."""
    if torch.cuda.is_available():
        pytest.skip("the real GPU is tested instead")
    mode, stream = PretendGpu(), SimpleNamespace(synchronize=lambda: None)
    answers = {
        "device_count": 1,
        "current_device": 0,
        "Stream": stream,
        "current_stream": stream,
        "default_stream": stream,
        "set_stream": None,
        "mem_get_info": (8 << 30, 8 << 30),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)
    # A mode belongs to one thread, and each worker starts by choosing its device.
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: mode.__enter__())
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(
        kernels,
        "bodies_for",
        lambda device_type, real=kernels.bodies_for: (
            kernels.plain if device_type == "cuda" else real(device_type)
        ),
    )
    monkeypatch.setitem(network.BATCHES, "cuda", (1 << 16, 1))
    with mode:
        yield mode
    for remembered in (
        pools._gpu_pools,
        devices.gpu_problem,
        orient._window,
        clefts._parabolas,
        focus._tables,
        knn.search_name,
    ):
        remembered.cache_clear()
