import pandas as pd

from synapse_detect import evaluate
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue


def test_marks_outside_the_regions_are_neither_hits_nor_misses(quick_settings):
    pixels, points = synthetic_tissue()
    region = pd.DataFrame([{"z": 0, "y": 0, "x": 0, "height": 768, "width": 520, "label": "region"}])
    marks = pd.concat([pd.DataFrame(points, columns=["z", "y", "x"]).assign(label="synapse"), region])
    inside = int((points[:, 2] < 520).sum())
    tables = evaluate(pixels, marks, quick_settings, ks=[3], pixel_size_nm=PIXEL_SIZE_NM, device="cpu").tables
    assert inside < len(points)
    assert tables["outcomes"]["outcome"].isin(["hit", "miss"]).sum() == len(tables["distances"]) == inside
