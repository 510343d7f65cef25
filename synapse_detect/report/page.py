"""The report as one HTML page that needs no other file."""

from typing import Any

import cv2
import numpy as np

from synapse_detect import __version__
from synapse_detect.config import Settings
from synapse_detect.evaluation.cross_validation import Evaluation
from synapse_detect.evaluation.outcomes import VIEW_DEPTH_NM, View
from synapse_detect.io.images import Image
from synapse_detect.io.marks.marked_area import describe_area, is_narrowed
from synapse_detect.model import PICTURE_NM_PER_PX, PICTURE_PX
from synapse_detect.report import plots
from synapse_detect.report.pictures import RING_NM, area_picture, to_display
from synapse_detect.report.templates import data_address, render
from synapse_detect.training.folds import guard_nm
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM

VIEW_SIDE_PX = 1000


def render_page(evaluation: Evaluation, sweep_plot: bytes) -> str:
    tables, settings = evaluation.tables, evaluation.settings
    images, marks = evaluation.images, evaluation.marks
    match_nm = round(WHOLE_MATCH_RADIUS_NM if settings.is_whole else MATCH_RADIUS_NM)
    figures = {
        "sweep": sweep_plot,
        "curve": plots.plot_curve(tables["precision-recall"], evaluation.headline),
        "distances": plots.plot_distances(tables["distances"], match_nm),
    }
    if "learning-curve" in tables:
        figures["learning"] = plots.plot_learning_curve(tables["learning-curve"])
    if "outlined_hits" in evaluation.headline:
        figures["lengths"] = plots.plot_lengths(tables["measurements"])
    return render(
        "page.html",
        evaluation=evaluation,
        headline=evaluation.headline,
        settings=settings,
        rows={name: table.to_dict("records") for name, table in tables.items()},
        outcome_counts=tables["outcomes"]["outcome"].value_counts().to_dict(),
        causes=tables["outcomes"]["cause"].value_counts().to_dict(),
        figures={name: data_address("png", content) for name, content in figures.items()},
        views=[_view(view, evaluation.images[view.block.image]) for view in evaluation.views],
        area=describe_area(marks, images),
        area_picture=area_picture(images, marks) if is_narrowed(marks, images) else None,
        changed_settings=_differences(settings.model_dump(), Settings(marking=settings.marking).model_dump()),
        metric_names=plots.METRIC_NAMES,
        stage_names=plots.STAGE_NAMES,
        match_nm=match_nm,
        guard_nm=round(guard_nm(settings)),
        patch_nm=round(PICTURE_PX * PICTURE_NM_PER_PX),
        view_depth_nm=VIEW_DEPTH_NM,
        ring_nm=RING_NM,
        version=__version__,
    )


def _view(view: View, image: Image) -> dict[str, Any]:
    block = view.block
    pixels = image.read(block.z, slice(*block.rows[:2]), slice(*block.columns[:2])).astype(np.float32)
    zoom = min(1, VIEW_SIDE_PX / max(block.shape))
    size_px = [max(1, round(side * zoom)) for side in reversed(block.shape)]
    size_nm = np.multiply(block.shape, image.pixel_size_nm)
    return {
        "picture": to_display(cv2.resize(pixels, size_px, interpolation=cv2.INTER_AREA)),
        "place": image.locate(block.z),
        "corner_px": (block.rows.start + image.corner[1], block.columns.start + image.corner[2]),
        "size_nm": size_nm.round().tolist(),
        "marks": view.marks_yx.round().tolist(),
        "detections": view.detections_yx.round().tolist(),
        # The outer edges of the folds, which are infinite, go just out of sight.
        "boxes": view.fold_boxes.clip(-RING_NM, size_nm + RING_NM).round().tolist(),
    }


def _differences(values: dict[str, Any], defaults: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    changed: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            changed |= _differences(value, defaults[name], f"{prefix}{name}.")
        elif value != defaults[name]:
            changed[prefix + name] = value
    return changed
