import functools
import os
from pathlib import Path

import filelock
import pytest
import torch
from hypothesis import settings

from synapse_detect import Detector, Settings
from synapse_detect.cli import main
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of real images and format examples, which the repository may not hold."""
    folder = os.environ.get("SYNAPSE_DETECT_REFERENCE_DATA")
    if not folder:
        pytest.skip("set SYNAPSE_DETECT_REFERENCE_DATA to run on real data")
    return Path(folder)


@pytest.fixture(scope="session")
def fit_once(tmp_path_factory):
    """`Detector.fit` on the CPU under a name. Workers that test side by side share the result."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def fit(name, *arguments, **options):
        with filelock.FileLock(folder / f"{name}.lock"):
            if not (path := folder / f"{name}.safetensors").exists():
                Detector.fit(*arguments, device="cpu", **options).save(path)
        return Detector.load(path, "cpu")

    return fit


@pytest.fixture(scope="session")
def train_on(reference_data, fit_once):
    """The default model of a real set's half a. Only vnc's chooses its threshold, which takes long."""
    data, settings = reference_data / "data", {"vnc": Settings(), "epfl": Settings(threshold=0.5)}
    return functools.cache(
        lambda name: fit_once(name, data / name / "a", data / name / "a.csv", settings[name])
    )


@pytest.fixture(scope="session")
def quick_settings():
    """Trains in a second or two, without the network."""
    encoder = {"patch_px": 24, "nm_per_px": 18, "width": 8, "depth": 3, "steps": 100}
    changes = {
        "first_pass": {"encoder": encoder},
        "features": {"kind": "learned", "encoder": encoder},
    }
    return Settings().changed(changes | {"threshold_folds": 2})


@pytest.fixture(scope="session")
def detector(quick_settings):
    """Trained on synthetic tissue, on the CPU."""
    return Detector.fit(*synthetic_tissue(seed=0), quick_settings, pixel_size_nm=PIXEL_SIZE_NM, device="cpu")


@pytest.fixture(scope="session")
def model_path(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "synthetic.safetensors"
    detector.save(path)
    return path


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command line in this process. Gives the exit code, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["synapse-detect", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        code = stopped.value.code
        return (1, out, f"{err}{code}\n") if isinstance(code, str) else (code or 0, out, err)

    return run


@pytest.fixture(scope="session")
def whole_settings(quick_settings):
    """For whole synapses. The blocks are small, so that a small volume has several along each axis."""
    voter = {"cube_px": (6, 12, 12), "nm_per_px": (48, 30, 32), "width": 8, "steps": 160, "views": 2}
    whole = {"voter": voter, "blocks": {"side_nm": 2000}, "block_depth_nm": 1300, "threshold_folds": 2}
    return quick_settings.changed({"whole": whole})


@pytest.fixture(scope="session")
def whole_detector(whole_settings, fit_once):
    """Trained on a synthetic volume with one mark for each synapse."""
    scale = {"pixel_size_nm": 24, "section_thickness_nm": 40}
    return fit_once("whole", *synthetic_volume(0), whole_settings, **scale)
