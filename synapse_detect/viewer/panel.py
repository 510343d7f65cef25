"""The dock panel: each control calls the review, and then everything is drawn again."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import napari
import numpy as np
import pandas as pd
from qtpy.QtCore import QSignalBlocker, Qt, QTimer
from qtpy.QtWidgets import (
    QApplication,
    QButtonGroup,
    QComboBox,
    QFileDialog,
    QLabel,
    QMessageBox,
    QRadioButton,
    QSlider,
    QVBoxLayout,
    QWidget,
)

from synapse_detect.errors import InputError
from synapse_detect.geometry.polygons import drawn_length
from synapse_detect.model import Origin
from synapse_detect.progress import Progress
from synapse_detect.review import Place, Review
from synapse_detect.viewer.canvas import Canvas
from synapse_detect.viewer.mouse import follow_press
from synapse_detect.viewer.widgets import Background, Gallery, Message, Text, TypeKeys, button, row, shortcut

POLL_MS = 100
SLIDER_STEPS = 100
TOOL_HINTS = {
    "Select": "Click a detection to see why it was found.",
    "Synapse": "Click the middle of each synapse. Right-click erases.",
    "Not one": "Click what only looks like a synapse. Right-click erases.",
    "Region": "Drag a box in which you mark all. Right-click erases.",
    "Outline": "Drag around a synapse's dense stain, or along it.",
    "Direction": "Drag across a synapse, from the presynaptic side to the postsynaptic.",
}


def action(method: Callable[..., None]) -> Callable[..., None]:
    """Errors become messages, and the window then shows the review as it is."""

    @functools.wraps(method)
    def run(panel: "Panel", *arguments: Any) -> None:
        panel.message.say("")
        with panel.message.errors():
            method(panel, *arguments)
        panel.refresh()

    return run


class Panel(QWidget):
    def __init__(self, viewer: napari.Viewer, review: Review) -> None:
        super().__init__()
        self.viewer, self.review, self.canvas = viewer, review, Canvas(viewer, review)
        self.current: Place | None = None
        self.message, self.background = Message(), Background()
        self.gallery = Gallery(self.show_example, self.remove_example)
        self.hint, self.marked, self.count, self.question = Text(), Text(), Text(), Text()
        self._lay_out()

        viewer.mouse_drag_callbacks.append(self._on_press)
        viewer.mouse_double_click_callbacks.clear()  # Two quick marks would zoom.
        viewer.dims.events.current_step.connect(self._on_step)
        self.destroyed.connect(lambda: self._let_go())
        if application := QApplication.instance():
            application.aboutToQuit.connect(self.background.cancel)
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._poll)
        self._timer.start(POLL_MS)

        self.tools["Select" if review.has_model or len(review.detections) else "Synapse"].click()
        if review.has_model:
            self.detect()
        saving = "Going on from" if review.was_resumed else "Each change is saved in"
        self.message.say(f"{saving} {review.path.name}")
        self.refresh()

    def _lay_out(self) -> None:
        self.chooser = QComboBox()
        self.chooser.addItems([image.name for image in self.review.images])
        self.chooser.activated.connect(lambda number: self.show_image(number))
        self.tools = {name: QRadioButton(name) for name in TOOL_HINTS}
        one_tool = QButtonGroup(self)
        for tool in self.tools.values():
            one_tool.addButton(tool)
            tool.clicked.connect(lambda: self.refresh())
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(0, SLIDER_STEPS)
        self.slider.valueChanged.connect(self._on_slide)
        for control in (self.chooser, self.slider, *self.tools.values()):
            control.setFocusPolicy(Qt.FocusPolicy.NoFocus)

        self.buttons = {
            "Train": button("Train", self.train, "Train afresh on all marks and decisions, then detect"),
            "Detect": button("Detect", self.detect, "Detect everywhere, or in a large image around the view"),
            "Stages": button("Stages", self.toggle_stages, "Show or hide each stage's points in this view"),
            "Export": button(
                "Export…", self.export, "Write the proofread detections and the corrected model"
            ),
        }
        keys = {
            "Next": ("K", self.next),
            "Accept": ("Y", lambda: self.decide(self.review.accept)),
            "Reject": ("N", lambda: self.decide(self.review.reject)),
            "Undo": ("U", self.undo),
        }
        for name, (key, method) in (keys | {"Flip": ("F", self.flip)}).items():
            self.buttons[name] = button(f"{name} ({key})", method)
            shortcut(self, key, self.buttons[name].click)
        self.types = TypeKeys(self.review.type_names, self.set_type)

        layout = QVBoxLayout(self)
        layout.setSpacing(4)
        for widget in (
            self.chooser,
            QLabel("<b>1. Mark</b>"),
            row(*list(self.tools.values())[:3]),
            row(*list(self.tools.values())[3:]),
            self.hint,
            self.marked,
            QLabel("<b>2. Train and detect</b>"),
            row(*(self.buttons[name] for name in ("Train", "Detect", "Stages", "Export"))),
            self.background,
            self.slider,
            self.count,
            QLabel("<b>3. Proofread</b>"),
            row(*(self.buttons[name] for name in keys)),
            row(self.types, self.buttons["Flip"]),
            self.message,
            self.question,
            self.gallery,
        ):
            layout.addWidget(widget)
        layout.addStretch()
        self.chooser.setVisible(len(self.review.images) > 1)

    @property
    def tool(self) -> str:
        return next(name for name, tool in self.tools.items() if tool.isChecked())

    def refresh(self) -> None:
        with self.message.errors():
            review, is_idle = self.review, not self.background.is_busy
            self.chooser.setCurrentIndex(self.canvas.number)
            self.hint.setText(TOOL_HINTS[self.tool])
            regions = "inferred" if review.marks.is_area_inferred else len(review.marks.regions)
            self.marked.setText(
                f"Synapses: {len(review.marks.synapses)}   Not: {len(review.marks.background)}   "
                f"Fully marked regions: {regions}"
            )
            with QSignalBlocker(self.slider):
                self.slider.setValue(round(review.threshold * SLIDER_STEPS))
            for name, is_usable in {
                "Train": is_idle,
                "Detect": is_idle and review.has_model,
                "Stages": is_idle and review.has_model,
                "Next": len(review.detections) > 0,
                "Accept": self.current is not None,
                "Reject": self.current is not None,
                "Flip": self.current is not None,
            }.items():
                self.buttons[name].setEnabled(is_usable)
            self.slider.setEnabled(len(review.detections) > 0)
            self._show_detections()
            self._explain()

    def _show_detections(self) -> None:
        status = self.review.shown()["status"]
        self.count.setText(
            f"Threshold {self.review.threshold:.2f}: {len(status)} detections, "
            f"{(status == 'unreviewed').sum()} unreviewed"
        )
        self.canvas.draw(self.current)

    def _explain(self) -> None:
        current, review = self.current, self.review
        neighbours = review.explain(current) if current and review.has_model else []
        self.gallery.show_neighbours(neighbours)
        score = review.score_at(current) if current else None
        details = review.details_at(current) if current else None
        self.question.setText(
            ("Is the pink box on a synapse?" if current else "")
            + (f" Score {score:.2f}." if score is not None else "")
            + (
                _described(details, review.images[current.image].pixel_size_nm)
                if current and details is not None
                else ""
            )
            + ("\nThe nearest training examples, with their distances:" if neighbours else "")
        )

    @action
    def show_image(self, number: int) -> None:
        self.current = None
        self.canvas.show_image(number)

    @action
    def train(self) -> None:
        around = self.canvas.centre

        def work(progress: Progress) -> float:
            self.review.train(progress)
            return self.review.detect(around, progress)

        self.background.start(work, self._on_detected)

    @action
    def detect(self) -> None:
        self.background.start(functools.partial(self.review.detect, self.canvas.centre), self._on_detected)

    def _on_detected(self, share: float) -> None:
        self.current = None
        self.tools["Select"].setChecked(True)
        part = "" if share == 1 else f" in {share:.1%} of the tissue, around the view"
        self.message.say(f"Detected{part}. Press K to proofread.")

    @action
    def toggle_stages(self) -> None:
        if self.canvas.shows_stages:
            self.canvas.draw_stages({})
        else:
            centre = self.canvas.centre
            then = functools.partial(self._on_stages, centre)
            self.background.start(lambda _: self.review.stage_points(centre), then)

    def _on_stages(self, place: Place, points: dict[str, Any]) -> None:
        if place[:2] == self.canvas.centre[:2]:
            self.canvas.draw_stages(points)
            counts = ", ".join(f"{name} {len(part)}" for name, part in points.items())
            self.message.say(f"Points left here: {counts}. Window > Layer List shows the other stages.")

    @action
    def next(self) -> None:
        self._ask(self.review.next(skip=self.current))

    @action
    def decide(self, record: Callable[[Place], None]) -> None:
        assert self.current is not None
        record(self.current)
        self._ask(self.review.next())

    @action
    def set_type(self, name: str | None) -> None:
        if self.current is None:
            raise InputError("select a synapse first, then press its type's key")
        self.review.set_type(self.current, name)

    @action
    def flip(self) -> None:
        assert self.current is not None
        self.review.flip_direction(self.current)

    def _ask(self, place: Place | None) -> None:
        self.current = place
        if place is None:
            self.message.say("Nothing is left to review. Train again, lower the threshold or export.")
        else:
            self.canvas.go_to(place)

    @action
    def undo(self) -> None:
        place = self.review.undo()
        if place is not None and self.tool == "Select":
            self._ask(place)
        self.message.say("Undone.")

    @action
    def show_example(self, origin: Origin) -> None:
        place = self.review.place_of(origin)
        if place is None:
            raise InputError(f"{origin.image}: is not open in this review")
        self._ask(place)

    @action
    def remove_example(self, origin: Origin) -> None:
        self.review.remove_example(origin)
        self.message.say("Removed the example. U brings it back.")

    @action
    def export(self) -> None:
        folder = QFileDialog.getExistingDirectory(self, "Export to", str(self.review.path.parent))
        if not folder:
            return
        old = [path for path in self.review.export_paths(folder) if path.exists()]
        question = (
            f"This folder holds an earlier export or files of the same names ({len(old)}). Replace them?"
        )
        if not old or QMessageBox.question(self, "Export", question) == QMessageBox.StandardButton.Yes:
            self.review.export(Path(folder), overwrite=True)
            self.message.say(f"Exported {len(self.review.results())} synapses to {folder}")

    @action
    def click(self, place: Place, is_left: bool) -> None:
        if self.tool == "Select":
            near = self.review.details_at(place)  # A mark may have no detection.
            self.current = self.review.detection_near(place) or (None if near is None else Place.of(near))
        elif self.tool in ("Outline", "Direction"):
            return
        elif not is_left:
            (self.review.erase_region if self.tool == "Region" else self.review.erase)(place)
        elif self.tool != "Region":
            self.review.mark(place, self.tool == "Synapse")

    @action
    def finish_drag(self, path: list[Place]) -> None:
        points_yx = np.array([place[2:] for place in path])
        y, x = ((points_yx.min(0) + points_yx.max(0)) / 2).round(1).tolist()
        middle = path[0]._replace(y=y, x=x)
        if self.tool == "Region":
            self.review.add_region(path[0], *points_yx[-1])
        elif self.tool == "Outline":
            self.review.set_outline(middle, points_yx)
        else:
            self.review.set_direction(middle, path[0], path[-1])

    def _on_press(self, viewer: napari.Viewer, event: Any) -> Iterator[None]:
        if self.isVisible() and viewer.dims.ndisplay == 2:
            yield from follow_press(event, self.canvas, self.tool, self.click, self.finish_drag)

    def _let_go(self) -> None:
        """The user may close the panel and keep the viewer."""
        self.background.cancel()
        self.canvas.pyramid.close()
        self.viewer.mouse_drag_callbacks.remove(self._on_press)
        self.viewer.dims.events.current_step.disconnect(self._on_step)

    def _on_slide(self, value: int) -> None:
        self.review.threshold = value / SLIDER_STEPS
        with self.message.errors():
            self._show_detections()

    def _on_step(self) -> None:
        with self.message.errors():
            self.canvas.follow_layer(self.current)

    def _poll(self) -> None:
        was_busy = self.background.is_busy
        with self.message.errors():
            self.canvas.redraw_overview()
            self.background.poll()
        if was_busy and not self.background.is_busy:
            self.refresh()
        if problem := self.canvas.pyramid.problem:
            self.canvas.pyramid.problem = ""
            self.message.say(problem, is_error=True)


def _described(details: pd.Series, pixel_size_nm: float) -> str:
    kind = f" Type: {details['type']}." if isinstance(details["type"], str) else ""
    has_outline = isinstance(details["outline"], np.ndarray)
    return kind + (f" {drawn_length(details['outline']) * pixel_size_nm:.0f} nm long." if has_outline else "")
