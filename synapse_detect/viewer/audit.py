"""The window of an audit: one picture, one question, one key."""

from functools import partial

import napari
import numpy as np
from qtpy.QtWidgets import QVBoxLayout, QWidget

from synapse_detect.study.audit import Audit, Question
from synapse_detect.viewer.widgets import Message, Text, button, fill_screen, row, shortcut

PANEL_WIDTH_PX = 300
KEYS = {"N": 0, "Y": 1} | {str(count): count for count in range(10)}
SHADE_OPACITY = 0.22


def open_audit(audit: Audit) -> "AuditPanel":
    """A new napari window on `audit`. Outside a notebook, call `napari.run()` next."""
    viewer = napari.Viewer(title="synapse-detect: audit")
    panel = AuditPanel(viewer, audit)
    fill_screen(viewer, viewer.window.add_dock_widget(panel, name="Audit"))
    panel.show_question()
    return panel


class AuditPanel(QWidget):
    def __init__(self, viewer: napari.Viewer, audit: Audit) -> None:
        super().__init__()
        self.viewer, self.audit = viewer, audit
        self.question, self.status, self.message = Text(), Text(), Message()
        self.setMinimumWidth(PANEL_WIDTH_PX)
        layout = QVBoxLayout(self)
        answers = row(*(button(str(count), partial(self.answer, count)) for count in range(6)))
        hint = Text(
            "Press the number. N is 0 and Y is 1. The arrow keys step through layers, and S hides the shade."
        )
        for widget in (
            self.question,
            answers,
            hint,
            button("Undo (U)", self.undo),
            self.status,
            self.message,
        ):
            layout.addWidget(widget)
        for key, count in KEYS.items():
            shortcut(self, key, partial(self.answer, count))
        shortcut(self, "U", self.undo)
        shortcut(self, "S", self._toggle_shade)

    def answer(self, synapses: int) -> None:
        with self.message.errors():
            if self.viewer.layers:  # Nothing is answered unseen.
                self.audit.answer(synapses)
            self.show_question()

    def undo(self) -> None:
        with self.message.errors():
            self.audit.undo()
            self.show_question()

    def show_question(self) -> None:
        count, status = self.audit.count, "{} of {} answered and saved.".format(*self.audit.progress)
        # The width alone: the count itself could steer the answers.
        if count and count.estimate:
            status += f" The interval is now ±{count.high / count.estimate - 1:.0%}."
        self.status.setText(status)
        try:
            question = self.audit.question()
        except BaseException:
            self.viewer.layers.clear()
            raise
        if question is None:
            self.viewer.layers.clear()
            self.question.setText("All are answered. Close the window and run report, or extend with --size.")
        else:
            self._show(question)

    def _show(self, question: Question) -> None:
        self.question.setText(question.text)
        low, high = np.percentile(question.pixels[:, ::3, ::3], (0.5, 99.5)).tolist()
        if len(self.viewer.layers) != 2:
            self.viewer.layers.clear()
            self.viewer.add_image(
                np.zeros((2, 2, 2), np.float32), name="tissue", rgb=False, interpolation2d="linear"
            )
            self.viewer.add_image(np.zeros((2, 2, 2, 4), np.uint8), name="shade", rgb=True)
        tissue, shade = self.viewer.layers
        tissue.data = ((question.pixels - low) / (high - low or 1)).astype(np.float32)
        shade.data = ~question.is_asked[..., None] * np.array([0, 90, 255, 255 * SHADE_OPACITY], np.uint8)
        tissue.contrast_limits, shade.visible = (0, 1), True
        self.viewer.dims.set_point(0, question.layer)
        self.viewer.reset_view()

    def _toggle_shade(self) -> None:
        for shade in self.viewer.layers[1:]:
            shade.visible = not shade.visible
