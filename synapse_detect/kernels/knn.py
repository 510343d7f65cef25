"""Exact nearest-neighbour search: FAISS wherever it can run beside torch, torch elsewhere."""

import functools
import importlib.util
import subprocess
import sys
import threading
from typing import Any

import torch
from torch import Tensor

GPU_SCRATCH_BYTES = 128 << 20
TORCH_BATCH_DISTANCES = 1 << 26
FAISS_PROBE = """import sys, faiss
resources, vectors = faiss.StandardGpuResources(), faiss.rand((64, 8))
resources.noTempMemory()
faiss.knn_gpu(resources, vectors, vectors, 3, device=int(sys.argv[1]))"""
_gpu_lock, _choosing = threading.Lock(), threading.Lock()


def nearest(queries: Tensor, examples: Tensor, k: int) -> Tensor:
    """(q, d) and (n, d) -> (q, k) indices of the nearest examples, the nearest first."""
    if not 0 < k <= len(examples):
        raise ValueError(f"cannot find {k} neighbours among {len(examples)} examples")
    with _choosing:
        search = SEARCHES[search_name(queries.device)] if len(queries) else torch_search
    return search(queries.contiguous(), examples.contiguous(), k)


def torch_search(queries: Tensor, examples: Tensor, k: int) -> Tensor:
    batches = queries.split(max(1, TORCH_BATCH_DISTANCES // len(examples)))
    return torch.cat([torch.cdist(batch, examples).topk(k, largest=False).indices for batch in batches])


def faiss_cpu_search(queries: Tensor, examples: Tensor, k: int) -> Tensor:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    return torch.from_numpy(faiss.knn(queries.numpy(), examples.numpy(), k)[1])


def faiss_gpu_search(queries: Tensor, examples: Tensor, k: int) -> Tensor:
    """Hands FAISS the tensors' own memory. `faiss.contrib.torch_utils` would patch FAISS for everyone."""
    import faiss

    distances = queries.new_empty(len(queries), k)
    indices = torch.empty_like(distances, dtype=torch.int64)
    call = faiss.GpuDistanceParams()
    call.metric, call.k, call.dims, call.device = faiss.METRIC_L2, k, queries.shape[1], queries.device.index
    call.vectors, call.numVectors = faiss.cast_integer_to_void_ptr(examples.data_ptr()), len(examples)
    call.queries, call.numQueries = faiss.cast_integer_to_void_ptr(queries.data_ptr()), len(queries)
    call.outDistances = faiss.cast_integer_to_float_ptr(distances.data_ptr())
    call.outIndices = faiss.cast_integer_to_void_ptr(indices.data_ptr())
    stream = torch.cuda.current_stream(queries.device)
    with _gpu_lock:
        resources = _gpu_resources()
        resources.setDefaultStream(call.device, faiss.cast_integer_to_cudastream_t(stream.cuda_stream))
        try:
            faiss.bfKnn(resources, call)
        finally:  # Else the next caller would wait on this stream, which may be recording a graph by then.
            resources.revertDefaultStream(call.device)
    return indices


SEARCHES = {"FAISS on the CPU": faiss_cpu_search, "FAISS on the GPU": faiss_gpu_search, "torch": torch_search}


@functools.cache
def search_name(device: torch.device) -> str:
    """The key in `SEARCHES` that serves `device`."""
    # Elsewhere FAISS and torch each bring an OpenMP runtime, and the two crash together.
    if sys.platform != "linux" or importlib.util.find_spec("faiss") is None:
        return "torch"
    if device.type == "cpu":
        return "FAISS on the CPU"
    return "FAISS on the GPU" if device.type == "cuda" and _faiss_works_on(device) else "torch"


def _faiss_works_on(device: torch.device) -> bool:
    import faiss

    if faiss.get_num_gpus() == 0 or not survives(FAISS_PROBE, str(device.index)):
        return False
    vectors = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        return torch.equal(faiss_gpu_search(vectors, vectors, 3), torch_search(vectors, vectors, 3))
    except RuntimeError:
        return False


def survives(program: str, *arguments: str) -> bool:
    """Whether a Python program ends well. An error in a FAISS kernel aborts the process that meets it."""
    return not subprocess.run(
        [sys.executable, "-P", "-c", program, *arguments], capture_output=True
    ).returncode


@functools.cache
def _gpu_resources() -> Any:
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(GPU_SCRATCH_BYTES)
    return resources
