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
