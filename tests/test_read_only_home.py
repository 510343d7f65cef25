"""Clusters often mount both the install and the home folder read-only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import synapse_detect
from synapse_detect.model import pretrained


@pytest.fixture
def run_python(tmp_path):
    """Files stand where the caches would be made, since permissions do not stop root."""
    package = Path(synapse_detect.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("home", "synapse_detect/kernels/cpu/__pycache__"):
        (tmp_path / name).touch()
    moved = ("XDG_", "NUMBA_", "TRITON_", "MPL")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(moved)}

    def run(script):
        options = {"cwd": tmp_path, "env": environment | {"HOME": str(tmp_path / "home")}}
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr

    return run


def test_cpu_kernels_and_plots_need_no_cache(run_python):
    run_python("""if True:
        import torch
        from synapse_detect import kernels
        from synapse_detect.report import plots
        assert kernels.shrink(torch.ones(1, 4, 4), 2).tolist() == [[[1, 1], [1, 1]]]
        plots.Figure().savefig("plot.png")
    """)


def test_triton_gets_a_cache(run_python):
    pytest.importorskip("triton")
    run_python("""if True:
        import synapse_detect.kernels.cuda
        from triton.runtime.cache import get_cache_manager
        get_cache_manager("00").put(b"code", "kernel")
    """)


def test_the_weights_are_fetched_to_a_folder_that_can_be_written(tmp_path, monkeypatch):
    def fetch(repository, name, cache_dir, **options):
        for folder in (cache_dir, os.environ["HF_XET_CACHE"]):
            Path(folder, name).touch()
        return Path(cache_dir, name)

    (tmp_path / "home").touch()
    monkeypatch.setenv("HF_XET_CACHE", "")
    for name in ("HF_HUB_CACHE", "HF_XET_CACHE"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(tmp_path / "home" / name))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch)
    assert pretrained.download().exists()
