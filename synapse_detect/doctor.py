"""What this machine will run, and what keeps its GPU from being used in full."""

import importlib.util
import os
import shutil
import sys
from typing import NamedTuple

import torch

from synapse_detect import __version__, kernels
from synapse_detect.kernels.convolution import fastest_dtype
from synapse_detect.kernels.devices import UnusableGpu, choose_device
from synapse_detect.kernels.knn import search_name


class Diagnosis(NamedTuple):
    facts: dict[str, str]
    advice: list[str]
    """One line for each problem, with its fix."""


def diagnose(device: str | torch.device = "auto") -> Diagnosis:
    """The device, kernels, precision and neighbour search that `device` gets, by trying them."""
    # Asking for a GPU that torch cannot see is the very case to explain.
    if str(device).lower().startswith("cuda") and not torch.cuda.is_available():
        return Diagnosis(_facts(torch.device("cpu")), [_why_no_gpu()])
    wants_gpu = str(device).lower() == "auto" and torch.cuda.is_available()
    try:
        chosen = choose_device("cuda" if wants_gpu else device)
    except UnusableGpu as error:
        return Diagnosis(_facts(torch.device("cpu")), [f"{error}."])
    advice = []
    if chosen.type == "cuda":
        advice = _gpu_advice(chosen)
    elif not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        advice = [_why_no_gpu()]
    return Diagnosis(_facts(chosen), advice)


def _facts(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        bodies = "plain PyTorch" if kernels.triton_problem() else "Triton"
    else:
        hardware = f"threads: {torch.get_num_threads()}, {torch.backends.cpu.get_cpu_capability()}"
        bodies = "OpenCV and Numba"
    return {
        "synapse-detect": __version__,
        "torch": str(torch.__version__),
        "CUDA GPUs": str(torch.cuda.device_count()),
        "Device": f"{device} ({hardware})",
        "Kernels": bodies,
        "Network precision": str(fastest_dtype(device)).removeprefix("torch."),
        "Neighbour search": search_name(device),
    }


def _why_no_gpu() -> str:
    if not shutil.which("nvidia-smi"):
        return (
            "No NVIDIA driver was found (no nvidia-smi). Install it, or start the container with --gpus all."
        )
    if torch.version.cuda is None:
        return (
            "There is an NVIDIA driver, but this build of torch is for the CPU only. "
            "Install a CUDA build: https://pytorch.org/get-started/locally/"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, and torch sees no GPU. Unset it, or name a GPU in it."
    return (
        f"torch is built for CUDA {torch.version.cuda} but sees no GPU. If nvidia-smi shows an older CUDA "
        "version, update the driver or install a build of torch for that version."
    )


def _gpu_advice(device: torch.device) -> list[str]:
    advice = []
    if problem := kernels.triton_problem():
        advice.append(
            f"Triton does not run ({problem}), so slower kernels are used. It comes with the CUDA builds of "
            "torch for Linux, and needs a C compiler and Python's headers (Debian: gcc and python3-dev)."
        )
    # Beyond Linux, FAISS is never used, so there is nothing to fix.
    if sys.platform == "linux" and search_name(device) == "torch":
        cause = "is not installed" if importlib.util.find_spec("faiss") is None else "cannot use this GPU"
        advice.append(
            f"FAISS {cause}, so torch does the same exact search there. For FAISS, on x86-64: "
            "pip uninstall faiss-cpu faiss-gpu, then pip install faiss-gpu."
        )
    return advice
