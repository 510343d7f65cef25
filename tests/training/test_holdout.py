import numpy as np
import pandas as pd
import pytest
import torch

from synapse_detect import Detector, ImageOptions, Stages, open_images, read_marks, score_detections
from synapse_detect.detection.candidates import accepted
from synapse_detect.geometry.coordinates import corner_nm_to_px
from synapse_detect.progress import silent
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue
from synapse_detect.training.fit import fit_model
from synapse_detect.training.folds import Box
from synapse_detect.training.holdout import HeldOut
from synapse_detect.training.train import prepare


@pytest.mark.parametrize("side_nm", [12000, 3000], ids=["one block", "four blocks"])
def test_a_held_out_fold_gets_the_scores_of_detect(quick_settings, side_nm):
    pixels, marks = synthetic_tissue(0, 600, 600, layers=2)
    images = open_images(pixels, ImageOptions(PIXEL_SIZE_NM, 50))
    settings = quick_settings.changed({"blocks": {"side_nm": side_nm}})
    data = prepare(images, read_marks(marks, images), settings, Stages(), None, torch.device("cpu"), silent)
    box, k = Box(x0=2000), settings.classify.k
    fit = fit_model(data, [box])

    in_fold = accepted(HeldOut.detect(data, fit, box, [1, k]).candidates[k], 0)
    ours = np.column_stack(
        [corner_nm_to_px(in_fold["corner_nm"], PIXEL_SIZE_NM).clip(0, 599), in_fold["final_score"]]
    )
    theirs = Detector(fit.model, 0).detect(images)[["y", "x", "score"]].to_numpy()
    ours, theirs = (rows[rows[:, 1] > box.x0 / PIXEL_SIZE_NM] for rows in (ours, theirs))
    assert len(ours) == len(theirs) > 20
    assert (np.abs(ours[:, None] - theirs) <= (0.06, 0.06, 2e-4)).all(2).any(1).all()


def test_much_tissue_is_held_packed_and_teaches_the_same(quick_settings, monkeypatch):
    monkeypatch.setattr("synapse_detect.training.reading.PACKED_ABOVE_NM2", 0)
    settings, (pixels, marks) = quick_settings.changed({"threshold": 0.5}), synthetic_tissue(1)
    settings = settings.changed({"features": {"kind": "disk"}})  # They look at the fine pixels.
    trained = Detector.fit(*synthetic_tissue(0), settings, pixel_size_nm=PIXEL_SIZE_NM, device="cpu")
    truth = pd.DataFrame(marks, columns=["z", "y", "x"])
    found = trained.detect(pixels, pixel_size_nm=PIXEL_SIZE_NM)
    assert score_detections(truth, found, pixel_size_nm=PIXEL_SIZE_NM)["f1"] > 0.85
