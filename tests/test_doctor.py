import sys
from types import SimpleNamespace

import pytest
import torch

from synapse_detect import Detector, InputError, diagnose, doctor, kernels
from synapse_detect.kernels import devices


@pytest.fixture
def no_gpu(monkeypatch):
    """A machine on which torch sees no GPU, with or without a driver and a CUDA build."""

    def set_up(has_driver, cuda_version=None, visible=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(doctor.shutil, "which", lambda name: name if has_driver else None)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return set_up


def test_a_machine_without_a_gpu_needs_no_advice(no_gpu):
    no_gpu(has_driver=False)
    facts, advice = diagnose()
    assert facts["Device"].startswith("cpu") and facts["Kernels"] == "OpenCV and Numba"
    assert advice == []


@pytest.mark.parametrize(
    ("machine", "device", "words"),
    [
        ((False,), "cuda", "No NVIDIA driver"),
        ((True,), "auto", "CPU only"),
        ((True, "13.0", ""), "auto", "CUDA_VISIBLE_DEVICES"),
        ((True, "13.0"), "cuda:1", "update the driver"),
    ],
)
def test_the_command_explains_an_idle_gpu(no_gpu, run_cli, machine, device, words):
    no_gpu(*machine)
    code, out, _ = run_cli("doctor", "--device", device)
    assert code == 0
    assert words in out and "Neighbour search" in out


def test_an_unknown_device_is_refused(run_cli):
    code, _, err = run_cli("doctor", "--device", "tpu")
    assert code == 1 and "auto, cpu, cuda" in err


@pytest.mark.skipif(sys.platform != "linux", reason="FAISS is used only on Linux")
@pytest.mark.parametrize("problem", [None, "RuntimeError: Failed to find C compiler"])
@pytest.mark.parametrize("search", ["FAISS on the GPU", "torch"])
def test_a_gpu_gets_advice_on_what_it_lacks(monkeypatch, problem, search):
    gpu = SimpleNamespace(name="Test card", total_memory=8 << 30)
    monkeypatch.setattr(doctor, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(doctor, "search_name", lambda device: search)
    monkeypatch.setattr(kernels, "triton_problem", lambda: problem)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    facts, advice = diagnose()
    assert (facts["Device"], facts["Network precision"]) == ("cuda:0 (Test card, 8 GiB)", "float16")
    assert facts["Kernels"] == ("plain PyTorch" if problem else "Triton")
    assert [line.split()[0] for line in advice] == ["Triton"] * bool(problem) + ["FAISS"] * (
        search == "torch"
    )


def test_a_card_that_is_too_old_for_torch_leads_to_the_cpu_and_the_reason(monkeypatch, run_cli, model_path):
    def no_kernel(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

    for name, answer in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(devices, "gpu_problem", devices.gpu_problem.__wrapped__)
    with pytest.warns(UserWarning, match="the CPU is used, since .*no kernel image"):
        assert Detector.load(model_path).device.type == "cpu"
    with pytest.raises(InputError, match="supports this card, or use --device cpu"):
        Detector.load(model_path, "cuda")
    for device in ("auto", "cuda"):
        code, out, _ = run_cli("doctor", "--device", device)
        assert code == 0 and "supports this card" in " ".join(out.split())
