import numpy as np
import pandas as pd
import pytest

from synapse_detect import ImageOptions, detect_to_folder, open_images
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

PLACE = ["z", "y", "x"]


def test_a_proofreaders_types_and_directions_reach_the_tables(disc_detector, discs, tmp_path):
    before = disc_detector.detect_synapses(discs[0])
    rows = before.index[before["type"] == "small"][:2]
    said = before.loc[rows, PLACE].round().assign(type=["=LARGE", "ribbon"])
    said[PARTNER_COLUMNS] = np.roll(before.loc[rows, PARTNER_COLUMNS].to_numpy(float), 3, 1)
    detect_to_folder(disc_detector, discs[0], tmp_path, decisions=said)
    after = pd.read_csv(tmp_path / "synapses.csv").query("score == 1").sort_values(["y", "x"])
    said = said.loc[before.loc[rows].sort_values(["y", "x"]).index]
    assert after["type"].fillna("").tolist() == said["type"].map({"=LARGE": "'=large", "ribbon": ""}).tolist()
    assert after[PARTNER_COLUMNS].to_numpy() == pytest.approx(said[PARTNER_COLUMNS].to_numpy(), abs=0.2)


def test_a_proofreaders_outlines_give_the_lengths(detector, tmp_path):
    images = open_images(synthetic_tissue(1, 400, 400)[0], ImageOptions(PIXEL_SIZE_NM))
    places = np.array([detector.detect(images)[PLACE].iloc[0], (0, 8, 30)], float)
    shapes = [[(0, -20), (3, 0), (0, 20), (-3, 0)], [(0, -10), (0, 10)]]
    outlines = [place[1:] + shape for place, shape in zip(places, shapes, strict=True)]
    said = pd.DataFrame(places, columns=PLACE).assign(outline=outlines)
    detect_to_folder(detector, images, tmp_path, decisions=said)
    lengths_nm = said[PLACE].merge(pd.read_csv(tmp_path / "detections.csv"))["length_nm"].tolist()
    assert lengths_nm == pytest.approx([40 * PIXEL_SIZE_NM, 20 * PIXEL_SIZE_NM], abs=6)
