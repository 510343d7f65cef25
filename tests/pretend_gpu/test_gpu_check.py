import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import Step


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_check", "-o", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu_check.main()
    assert not list(tmp_path.iterdir())


def test_a_step_that_fails_or_hangs_is_reported_and_the_rest_still_run(tmp_path):
    report = tmp_path / "report.md"
    fine = Step("Fine", ["calendar", "2000", "1"], 60)
    hangs = Step("Hangs", ["timeit", "import time; time.sleep(60)"], 0.1)
    assert gpu_check.check([fine], report)
    assert not gpu_check.check([Step("Broken", ["no_such_module"], 60), hangs, fine], report)
    for words in ("Broken: failed", "No module named", "Hangs: stopped", "Fine: passed", "January 2000"):
        assert words in report.read_text()


BARE_MACHINE = """
import sys
for name in "faiss dask distributed imagecodecs zarr cachetools roifile mrcfile pooch".split():
    sys.modules[name] = None
from pathlib import Path
from benchmarks import agreement, gpu_check, speed, workloads
from synapse_detect import Detector, ImageOptions, open_images, synthetic
import tests.test_cuda
pixels, marks = synthetic.synthetic_tissue(1, 512, 512)
(source,) = open_images(pixels, ImageOptions(9))
path = workloads.write_texture(Path(sys.argv[2]), source, 2, 512, 512, compression="zlib")
print(len(Detector.load(sys.argv[1]).detect(path)) / len(marks))
"""


def test_the_check_needs_no_format_library_faiss_or_dask(model_path, tmp_path):
    command = [sys.executable, "-c", BARE_MACHINE, model_path, tmp_path / "stack.tif"]
    done = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(2, abs=0.4)
