"""The two ways in: the `review` command, and napari's Plugins menu."""

from pathlib import Path
from typing import Any

import napari
from magicgui.widgets import CheckBox, Container, FileEdit, FloatSpinBox
from qtpy.QtWidgets import QScrollArea, QVBoxLayout, QWidget

from synapse_detect.io.images import open_images
from synapse_detect.io.options import ImageOptions
from synapse_detect.review import Review, default_review_path
from synapse_detect.viewer.panel import Panel
from synapse_detect.viewer.widgets import Message, button, fill_screen

PANEL_WIDTH_PX = 380
OPTIONAL_FILES = ("marks", "model", "detections")


def open_window(review: Review) -> Panel:
    """A new napari window on `review`. Outside a notebook, call `napari.run()` next."""
    viewer = napari.Viewer(title=f"synapse-detect: {review.images[0].name}")
    panel, area = Panel(viewer, review), Scrolling()
    area.setWidget(panel)
    fill_screen(viewer, viewer.window.add_dock_widget(area, name="Synapses", add_vertical_stretch=False))
    return panel


class Scrolling(QScrollArea):
    def __init__(self) -> None:
        super().__init__()
        self.setWidgetResizable(True)
        self.setMinimumWidth(PANEL_WIDTH_PX)


class OpenForm(Scrolling):
    """Asks for what the command takes as arguments, and then gives way to the panel."""

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        self._viewer, self.message = napari_viewer, Message()
        scale: dict[str, Any] = {"max": 1000, "step": 0.001, "tooltip": "0 takes it from the file"}
        self.fields = Container(
            widgets=[
                FileEdit(name="image", tooltip="A file, or type the path of a folder"),
                *(FileEdit(name=name, label=f"{name} (optional)") for name in OPTIONAL_FILES),
                FloatSpinBox(name="pixel_size_nm", label="pixel size, nm", **scale),
                FloatSpinBox(name="section_thickness_nm", label="sections, nm", **scale),
                CheckBox(name="stack", text="The folder's files are one stack"),
            ]
        )
        self.open_button = button("Open", self._open)
        form = QWidget()
        layout = QVBoxLayout(form)
        for widget in (self.fields.native, self.open_button, self.message):
            layout.addWidget(widget)
        layout.addStretch()
        self.setWidget(form)

    def _open(self) -> None:
        values = self.fields.asdict()
        paths = {name: values[name] for name in ("image", *OPTIONAL_FILES) if values[name] != Path()}
        image = paths.pop("image", None)
        if image is None:
            self.message.say("Choose an image.", is_error=True)
            return
        with self.message.errors():
            options = ImageOptions(
                values["pixel_size_nm"] or None, values["section_thickness_nm"] or None, values["stack"]
            )
            path = default_review_path(image, paths.get("marks"))
            panel = Panel(self._viewer, Review(open_images(image, options), path, **paths))
            self._form = self.takeWidget()  # It must outlive its own button's click.
            self.setWidget(panel)
