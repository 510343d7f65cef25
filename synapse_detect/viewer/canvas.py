"""The napari layers that show a review, one layer of one image at a time."""

from collections.abc import Mapping
from typing import Any

import napari
import numpy as np
import pandas as pd

from synapse_detect.geometry.boxes import outline
from synapse_detect.geometry.coordinates import edge_to_px
from synapse_detect.io.marks.records import BOX_COLUMNS
from synapse_detect.review import Place, Review
from synapse_detect.review.details import sides_of
from synapse_detect.viewer.pyramid import Pyramid

CLOSE_UP_NM = 2500
# A whole synapse stays in sight while the user steps through it, so that it is not marked twice.
WHOLE_DEPTH_NM = 200
RING = {"face_color": "transparent"}
POINT_STYLES: dict[str, dict[str, Any]] = {
    "detections": {**RING, "size": 280, "border_color": "yellow", "border_width": 0.06},
    "not synapses": {"size": 80, "face_color": "deepskyblue", "symbol": "x", "border_width": 0},
    "marks": {"size": 55, "face_color": "red", "border_width": 0},
    "current": {**RING, "size": 520, "border_color": "magenta", "symbol": "square", "border_width": 0.035},
}
"""Sizes are in nanometres."""
LINE_STYLES = {
    "fully marked": ("lime", "line", 2),
    "outlines": ("orange", "line", 2.5),
    "pre to post": ("cyan", "arrow", 2.5),
}
"""A colour, a style, and a width on the screen."""
NO_LINES = np.empty((0, 2, 2))
STAGE_COLOURS = ("violet", "cyan", "springgreen", "orange", "white")


class Canvas:
    """Its layers are only pictures. All changes go through the review."""

    def __init__(self, viewer: napari.Viewer, review: Review) -> None:
        self.viewer, self.review = viewer, review
        self.layers: dict[str, Any] = {}
        self._drawn_z: int | None = None
        self.number, self.pyramid = 0, Pyramid(review.images[0])
        self._show_tissue()
        self.camera, viewer.canvas.overlays.scale_bar.visible = viewer.scene.camera, True
        self.camera.events.zoom.connect(self._keep_outlines_thin)

    @property
    def z(self) -> int:
        return self.place_at(self.viewer.dims.point).z

    @property
    def centre(self) -> Place:
        return self.place_at((self.viewer.dims.point[-3], *self.camera.center[-2:]))

    @property
    def shows_stages(self) -> bool:
        return any(name.startswith("stage: ") for name in self.layers)

    def place_at(self, position_nm: Any) -> Place:
        z, y, x = np.divide(position_nm[-3:], self._scale_nm)
        layer = min(max(round(z), 0), self.pyramid.image.shape[0] - 1)
        return Place(self.number, layer, round(float(y), 1), round(float(x), 1))

    def show_image(self, number: int) -> None:
        if number != self.number:
            pyramid = Pyramid(self.review.images[number])
            self.close()
            self.number, self.pyramid = number, pyramid
            self._show_tissue()

    def go_to(self, place: Place) -> None:
        self.show_image(place.image)
        z_nm, *centre_nm = np.multiply(place[1:], self._scale_nm)
        self.viewer.dims.set_point(-3, z_nm)
        self.camera.center = centre_nm
        self.camera.zoom = max(self.camera.zoom, min(self.viewer.canvas.size) / CLOSE_UP_NM)

    def draw(self, current: Place | None) -> None:
        drawn_z, self._drawn_z = self._drawn_z, None  # Drawing can itself move napari's sliders.
        if drawn_z != self.z:
            self.draw_stages({})
        marks = self.review.marks
        tables = {
            "detections": self.review.shown(),
            "not synapses": marks.background,
            "marks": marks.synapses,
            "current": current.table() if current else marks.points[:0],
        }
        self.draw_regions()
        self.draw_details()
        for name, table in tables.items():
            self._draw_points(
                name, self._on_show(table, self._depth_nm)[["y", "x"]].to_numpy(), POINT_STYLES[name]
            )
        self._drawn_z = self.z

    def follow_layer(self, current: Place | None) -> None:
        """Draw again if the user has stepped to another layer."""
        if self._drawn_z not in (None, self.z):
            self.draw(current)

    def draw_regions(self, *being_drawn: tuple[float, float, float, float]) -> None:
        regions = edge_to_px(self._on_show(self.review.marks.regions)[BOX_COLUMNS].to_numpy())
        drawn = np.sort(np.reshape(being_drawn, (-1, 2, 2)), axis=1).reshape(-1, 4)
        lines = np.concatenate([outline(regions), outline(drawn)])
        self._draw_lines("fully marked", lines)

    def draw_details(self) -> None:
        """Outlines in their own layer, and arrows from the presynaptic side to the postsynaptic."""
        details = self.review.details(Place(self.number, self.z, 0, 0))
        outlines = self._on_show(details)["outline"].dropna()
        self._draw_lines("outlines", np.concatenate([NO_LINES, *map(_sides, outlines)]))
        arrows = sides_of(self._on_show(details, self._depth_nm))[..., 1:]
        self._draw_lines("pre to post", arrows[~np.isnan(arrows).any((1, 2))])

    def draw_path(self, points_yx: list[tuple[float, float]]) -> None:
        """What the user is drawing."""
        self._draw_lines("outlines", _sides(np.array(points_yx))[:-1])

    def _draw_lines(self, name: str, lines: np.ndarray) -> None:
        if not self._has(name):
            colour, style, _ = LINE_STYLES[name]
            self.layers[name] = self.viewer.add_vectors(
                ndim=2, name=name, edge_color=colour, vector_style=style, **self._placing(2)
            )
            self._keep_outlines_thin()
        self.layers[name].data = np.stack([lines[:, 0], lines[:, 1] - lines[:, 0]], 1)

    def draw_stages(self, points: Mapping[str, np.ndarray]) -> None:
        """Later stages get larger rings. Without points, the layers go."""
        self._remove([name for name in self.layers if name.startswith("stage: ")])
        for number, (name, part) in enumerate(points.items()):
            style = {"size": 20 + 18 * number, "border_color": STAGE_COLOURS[number], "border_width": 0.15}
            self._draw_points(f"stage: {name}", part, {**RING, **style, "visible": name == "candidates"})

    def redraw_overview(self) -> None:
        if self.pyramid.has_news:
            self.pyramid.has_news = False
            self.layers["tissue"].refresh()

    def close(self) -> None:
        self._drawn_z = None
        self.pyramid.close()
        self._remove(list(self.layers))

    def _show_tissue(self) -> None:
        levels = self.pyramid.levels
        self.layers["tissue"] = self.viewer.add_image(
            levels if len(levels) > 1 else levels[0],
            name=self.pyramid.image.name,
            rgb=False,
            multiscale=len(levels) > 1,
            contrast_limits=self.pyramid.contrast_limits,
            interpolation2d="linear",
            axis_labels=("z", "y", "x"),
            **self._placing(3),
        )
        self.viewer.reset_view()

    def _draw_points(self, name: str, points_yx: np.ndarray, style: dict[str, Any]) -> None:
        if not self._has(name):
            style = style | {"size": style["size"] / self._scale_nm[1], "canvas_size_limits": (4, 10000)}
            self.layers[name] = self.viewer.add_points(ndim=2, name=name, **style, **self._placing(2))
            self.viewer.layers.selection.active = self.layers["tissue"] if self._has("tissue") else None
        layer = self.layers[name]
        if not np.array_equal(layer.data, points_yx):
            layer.data = points_yx
            layer.selected_data = set()
        layer.editable = False

    def _keep_outlines_thin(self) -> None:
        for name in filter(self._has, LINE_STYLES):
            self.layers[name].edge_width = LINE_STYLES[name][2] / (self.camera.zoom * self._scale_nm[1])

    @property
    def _scale_nm(self) -> tuple[float, float, float]:
        return self.pyramid.image.voxel_nm

    def _placing(self, axes: int) -> dict[str, Any]:
        return {"scale": self._scale_nm[-axes:], "units": ("nm",) * axes}

    def _on_show(self, table: pd.DataFrame, depth_nm: float = 0) -> pd.DataFrame:
        is_near = (table["z"] - self.z).abs() * self._scale_nm[0] <= depth_nm
        return table[(table["image"] == self.number) & is_near]

    @property
    def _depth_nm(self) -> float:
        return WHOLE_DEPTH_NM if self.review.is_whole else 0

    def _has(self, name: str) -> bool:
        """The user may have deleted it."""
        return name in self.layers and self.layers[name] in self.viewer.layers

    def _remove(self, names: list[str]) -> None:
        for name in reversed(names):
            if self._has(name):
                self.viewer.layers.remove(self.layers[name])
            del self.layers[name]


def _sides(outline_yx: np.ndarray) -> np.ndarray:
    return np.stack([outline_yx, np.roll(outline_yx, -1, 0)], 1)
