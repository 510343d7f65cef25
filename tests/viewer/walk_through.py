"""Run by test_window.py in an empty folder: first through the command, then through napari's menu."""

import sys
from pathlib import Path
from unittest import mock

import napari
import numpy as np
import pandas as pd
import tifffile
from driver import RIGHT, User
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QLabel, QPushButton

from synapse_detect import Audit, ImageOptions, detect_to_folder
from synapse_detect.cli import app
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

PIXELS, SYNAPSES = synthetic_tissue(seed=0, height=640, width=768, layers=2)
TRUTH = SYNAPSES[SYNAPSES[:, 0] == 1, 1:]
SCALE = {"pixel_size_nm": PIXEL_SIZE_NM, "section_thickness_nm": 50}


def saved(label):
    table = pd.read_csv("tissue.review.csv")
    assert set(table["image"]) == {"tissue.tif"}
    return table[table["label"] == label]


def gaps_px(points, others):
    return np.linalg.norm(np.asarray(points)[:, None] - np.asarray(others), axis=2).min(1)


def first_visit():
    from synapse_detect.viewer.panel import Panel

    (panel,) = (widget for widget in QApplication.allWidgets() if isinstance(widget, Panel))
    user = User(panel)
    canvas_px, image_nm = np.array(user.viewer.canvas.size), np.array(PIXELS.shape[1:]) * PIXEL_SIZE_NM
    assert canvas_px[1] > 0.6 * panel.window().width()
    assert 0.9 < max(image_nm * panel.canvas.camera.zoom / canvas_px) <= 1
    user.press("Train")
    user.wait()
    assert panel.message.text().startswith("Too few marks")

    user.viewer.dims.set_current_step(0, 1)
    user.click(3, 760)
    user.click(5, 757, RIGHT)
    for y, x in TRUTH:
        user.click(y, x)
    user.press("Region")
    user.drag((2, 3), (630, 760))
    assert set(saved("synapse")["z"]) == {1} and len(saved("synapse")) == len(TRUTH)
    assert gaps_px(saved("synapse")[["y", "x"]], TRUTH).max() < 2
    assert np.allclose(saved("region")[["z", "y", "x", "height", "width"]], [[1, 2, 3, 629, 758]], atol=2)

    user.press("Train")
    panel.background.cancel_button.click()
    user.wait()
    assert panel.message.text() == "Cancelled." and not user.review.has_model
    user.press("Train")
    assert panel.background.is_busy
    user.wait()
    user.key(Qt.Key.Key_Left)
    assert len(user.drawn("marks")) == 0
    assert np.mean(gaps_px(TRUTH, user.drawn("detections")) < 12) > 0.8
    every, shown = user.review.detections, len(user.drawn("detections"))
    panel.slider.setValue(0)
    assert len(user.drawn("detections")) == (every["z"] == 0).sum() > shown
    assert f": {len(every)} detections" in panel.count.text()
    panel.slider.setValue(50)

    user.press("Stages")
    user.wait()
    assert len(user.drawn("stage: keypoints")) > len(user.drawn("stage: candidates")) > len(TRUTH)
    user.press("Stages")
    wrong = user.drawn("detections")[0]
    user.click(*wrong + 3)
    assert panel.current == (0, 0, *wrong) and len(panel.gallery.cards) == 6
    before = user.review.detector.model.origins
    panel.gallery.cards[-1].findChildren(QPushButton)[1].click()
    # An example with drawn dirt leaves together with the clean one from the same point.
    after = user.review.detector.model.origins
    assert len(after.drop_duplicates()) == len(before.drop_duplicates()) - 1

    user.key("n")
    assert saved("background")[["z", "y", "x"]].to_numpy().tolist() == [[0, *wrong]]
    asked = panel.current
    assert np.allclose(np.divide(panel.canvas.camera.center[1:], PIXEL_SIZE_NM), asked[2:])
    user.key("y")
    assert list(asked[1:]) in saved("synapse")[["z", "y", "x"]].to_numpy().tolist()
    user.key("u")
    assert panel.current == asked and len(saved("synapse")) == len(TRUTH)
    user.key("k")
    assert panel.current not in (None, asked)

    user.viewer.dims.set_current_step(0, 1)
    user.viewer.reset_view()
    y, x = TRUTH[np.linalg.norm(TRUTH - (320, 384), axis=1).argmin()]
    assert gaps_px([(y, x)], user.drawn("outlines")[:, 0])[0] < 10 and not len(user.drawn("pre to post"))
    user.press("Select")
    user.click(y, x)
    panel.types.setText("spine, shaft")
    user.key("2")
    assert "Type: shaft." in panel.question.text()
    user.press("Direction")
    user.drag((y - 12, x), (y + 12, x))
    user.key("f")
    user.press("Outline")
    user.drag((y, x - 15), (y, x + 15))
    (typed,) = saved("synapse").dropna(subset="type").itertuples()
    assert np.allclose([typed.y, typed.pre_y, typed.post_y], [y, y + 12, y - 12], atol=2)
    assert np.allclose(np.ptp(np.array(typed.outline.split(), float).reshape(-1, 2), axis=0), (0, 30), atol=2)
    assert np.allclose(user.drawn("pre to post")[:, 1], [(-24, 0)], atol=3)

    with mock.patch("qtpy.QtWidgets.QFileDialog.getExistingDirectory", return_value="out"):
        user.press("Export")
    exported = pd.read_csv("out/proofread.csv")
    assert gaps_px([wrong], exported[exported["z"] == 0][["y", "x"]])[0] > 12
    user.viewer.close()


def second_visit():
    viewer = napari.Viewer()
    _, form = viewer.window.add_plugin_dock_widget("synapse-detect")
    form.fields.image.value = "tissue.tif"
    form.open_button.click()
    assert "pixel size" in form.message.text()
    form.fields.update(SCALE)
    form.open_button.click()
    user = User(form.widget())
    user.viewer.dims.set_current_step(0, 0)
    wrong = saved("background")[["y", "x"]].to_numpy()
    assert np.array_equal(user.drawn("not synapses"), wrong)
    assert gaps_px(wrong, user.drawn("detections"))[0] > 12
    user.viewer.dims.set_current_step(0, 1)
    assert gaps_px(TRUTH, user.drawn("marks")).max() < 2
    marks = viewer.layers["marks"]
    assert np.allclose(marks.data_to_world(marks.data[0]), marks.data[0] * PIXEL_SIZE_NM)
    viewer.close()


def audit_visit():
    from synapse_detect.viewer.audit import AuditPanel

    (panel,) = (widget for widget in QApplication.allWidgets() if isinstance(widget, AuditPanel))
    panel.window().activateWindow()
    QTest.qWaitForWindowActive(panel.window())
    for key in "yn2u":
        QTest.keyClick(panel.viewer.window._qt_viewer.canvas.native, key)
    assert Audit("results").progress[0] == 2 and panel.status.text().startswith("2 of ")
    assert np.array_equal(panel.viewer.layers["shade"].data[..., 3] == 0, panel.audit.question().is_asked)
    texts = [label.text() for label in panel.window().findChildren(QLabel)]
    assert not any("other.tif" in text for text in [*texts, panel.viewer.title])
    panel.viewer.close()


tifffile.imwrite(Path("tissue.tif"), PIXELS)
tifffile.imwrite("other.tif", synthetic_tissue(seed=1, layers=2)[0])
options = [f"--{name.replace('_', '-')}={value}" for name, value in SCALE.items()]
with mock.patch("napari.run", first_visit):
    app(
        ["review", "tissue.tif", "--config", "settings.toml", "--device", "cpu", *options],
        standalone_mode=False,
    )
second_visit()
detect_to_folder(
    "tissue.review.trained.safetensors", "other.tif", "results", image_options=ImageOptions(**SCALE)
)
with mock.patch("napari.run", audit_visit):
    app(["audit", "results"], standalone_mode=False)
sys.stdout.write("Walked through.\n")
