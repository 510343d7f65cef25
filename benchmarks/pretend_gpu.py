"""A pretend GPU: tensors that lie in host memory, but say that they are on CUDA and obey its rules.

It finds tensors on the wrong device, counts launches and what crosses between the two, and runs the networks
in float16. It knows nothing of streams, of CUDA's own kernels or of speed.
"""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from synapse_detect import kernels
from synapse_detect.kernels import devices, knn, pools

GPU = torch.device("cuda", 0)
# These need a value or a size from the GPU, so the host waits for it.
WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "_unique2",
    "unique_dim",
    "bincount",
    "_linalg_check_errors",
    "equal",
}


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


class Operations(TorchDispatchMode):
    """Counts those that compute. Each is one launch, although a sort or a convolution takes a few."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        name = func.overloadpacket.__name__
        has_mask = name == "index" and any(at is not None and at.dtype == torch.bool for at in args[1])
        waits = name in WAITS or has_mask or func is torch.ops.aten.repeat_interleave.Tensor
        is_free = (
            func.is_view or torch.Tag.inplace_view in func.tags or "empty" in name or name == "_unsafe_view"
        )
        self.count(launches=(not is_free) + has_mask, waits=waits)
        return func(*args, **kwargs or {})


class PretendGpu(TorchFunctionMode):
    """Its `counts` are `launches`, `waits`, `bytes_up` and `bytes_down`, since `start_counting`."""

    def __init__(self):
        super().__init__()
        self.counts, self.is_counting, self._lock = Counter(), False, threading.Lock()

    def start_counting(self):
        self.counts, self.is_counting = Counter(), True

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
            tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor))]
        mixed = on_gpu and any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors)
        assert not mixed or name == "copy_", f"{name} got tensors of two devices"
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if kwargs.get("generator") is not None:
            assert (kwargs["generator"].device.type == "cuda") == on_gpu, f"{name} got the wrong generator"
        # Plain numbers go up through pageable memory, for which torch waits too.
        self.count(waits=on_gpu and name in ("tolist", "tensor", "new_tensor"))
        with Operations(self.count) if on_gpu and self.is_counting else nullcontext():
            result = func(*args, **kwargs)
        return placed(result, True) if on_gpu and name != "copy_" else result

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, is_queued, layout = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = on_gpu != is_on_gpu(tensor)
        if crosses:
            self.count(**{"bytes_up" if on_gpu else "bytes_down": tensor.nbytes}, waits=not is_queued)
        self.count(launches=crosses or (on_gpu and dtype not in (None, tensor.dtype)))
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format
        )
        return placed(moved, on_gpu)


@contextmanager
def pretend_gpu(bodies=kernels.plain):
    """Makes `device="cuda"` work, in every thread. `bodies` serve for the kernels."""
    mode = PretendGpu()
    stream = SimpleNamespace(synchronize=lambda: mode.count(waits=1))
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
    stand_ins = {name: lambda *device, answer=answer: answer for name, answer in answers.items()}
    real_bodies = kernels.bodies_for
    with (
        # A mode belongs to one thread, and each worker starts by choosing its device.
        mock.patch.multiple(torch.cuda, **stand_ins, set_device=lambda device: mode.__enter__()),
        mock.patch.object(Tensor, "record_stream", lambda tensor, stream: None),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(
            kernels, "bodies_for", lambda kind: bodies if kind == "cuda" else real_bodies(kind)
        ),
        mode,
    ):
        yield mode
    for remembered in (devices.remembered_table, pools._gpu_pools, devices.gpu_problem, knn.search_name):
        remembered.cache_clear()
