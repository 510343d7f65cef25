import shutil

import pandas as pd
import pytest
import tifffile

from synapse_detect import ImageOptions, detect_to_folder
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

MEMBERS = [(group, animal) for group in ("<b>treated", "control") for animal in ("m1", "m2")]


@pytest.fixture(scope="session")
def finished_study(model_path, tmp_path_factory):
    root, marks = tmp_path_factory.mktemp("study"), []
    for seed, (group, animal) in enumerate(MEMBERS, start=1):
        pixels, places = synthetic_tissue(seed=seed)
        (root / "images" / group / animal).mkdir(parents=True)
        tifffile.imwrite(root / "images" / group / animal / "s.tif", pixels[0])
        marks.append(pd.DataFrame(places, columns=["z", "y", "x"]).assign(image=f"{group}/{animal}/s.tif"))
    pd.concat(marks).to_csv(root / "marks.csv", index=False)
    options = ImageOptions(PIXEL_SIZE_NM)
    detect_to_folder(model_path, root / "images", root / "results", image_options=options, device="cpu")
    return root


@pytest.fixture
def results(finished_study, tmp_path):
    """Of four animals in two groups, with one image each."""
    return shutil.copytree(finished_study / "results", tmp_path / "results")


@pytest.fixture
def marks(finished_study):
    return pd.read_csv(finished_study / "marks.csv")
