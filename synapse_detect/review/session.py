"""A review: marks, a model and its detections, kept in step."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from synapse_detect.batch.run import detect_to_folder
from synapse_detect.config import Settings
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.geometry.polygons import as_drawn
from synapse_detect.io.files import PathLike, check_output
from synapse_detect.io.images import open_images
from synapse_detect.io.marks.records import by_name
from synapse_detect.io.marks.units import MOST_PARTNER_NM
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, MarkOptions
from synapse_detect.io.run_record import record_beside
from synapse_detect.kernels.devices import choose_device
from synapse_detect.model import Neighbour, Origin
from synapse_detect.progress import Progress, silent
from synapse_detect.review import export as exporting
from synapse_detect.review.corrections import Corrector
from synapse_detect.review.details import shown_details, sides_of
from synapse_detect.review.editing import MarkEditor
from synapse_detect.review.given import read_detections
from synapse_detect.review.given_run import GivenRun
from synapse_detect.review.history import History, Notes
from synapse_detect.review.live import DETECTION_COLUMNS, LiveDetections, blocks_around, in_blocks
from synapse_detect.review.order import informative_first
from synapse_detect.review.places import Place, by_number, nearest
from synapse_detect.review.stage_points import stage_points
from synapse_detect.stages.chain import STANDARD_STAGES
from synapse_detect.training.removed import comes_from

SUFFIX = ".review.csv"
# Missed synapses lie below the threshold, so the queue reaches down to this share of it.
LOWEST_ASKED = 0.1


class _Engine(NamedTuple):
    """Replaced as a whole, so that one thread can train or detect while another marks."""

    corrector: Corrector | None = None
    candidates: LiveDetections | None = None


def default_review_path(image: Path, marks: Path | None) -> Path:
    """Beside the marks, or else beside the image. The file of an earlier review stands for itself."""
    source = (marks or image).resolve()
    return source if source.name.endswith(SUFFIX) else source.with_name(source.stem + SUFFIX)


class Review(MarkEditor):
    """Mark, train, detect, proofread and export. Each change is saved before the call returns.

    Tables have the columns image, z, y and x of a `Place`. Only `results` names its images, as files do.

    Args:
        images: As for `Detector.fit`; use `open_images` to pass a pixel size.
        path: The CSV file that receives the marks. If it exists, the review goes on from it.
        marks: What a new review starts from. It is only read.
        model: A `Detector` or its file; by default the one that this review last trained.
        detections: The folder that `detect` wrote, or its table's file.
        settings: For training; by default the model's.

    Attributes:
        threshold: The least score that counts as a detection.
    """

    def __init__(
        self,
        images: Any,
        path: PathLike,
        *,
        marks: Any = None,
        model: Detector | PathLike | None = None,
        detections: PathLike | None = None,
        mark_options: MarkOptions = DEFAULT_MARK_OPTIONS,
        settings: Settings | None = None,
        weights: Path | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        images, self.path = [image.whole for image in open_images(images)], Path(path)
        self.model_path = self.path.with_suffix(".trained.safetensors")
        if self.path.suffix.lower() != ".csv":
            raise InputError(f"{path}: is to hold marks; give a name that ends in .csv")
        if detections is not None and Path(detections).is_dir():
            detections = Path(detections, "detections.csv")
        check_output(self.path, [detections] if detections else [], overwrite=True)
        sources = (marks, model, detections, self.path)
        self._inputs = [source for source in sources if isinstance(source, str | Path)]
        self._weights, self._device = weights, choose_device(device)
        if model is None and self.path.exists() and self.model_path.exists():
            model = self.model_path
        if not isinstance(model, Detector | None):
            model = Detector.load(model, self._device)
        settings = settings or (
            model.given_settings or model.settings.for_retraining() if model else Settings()
        )
        record = record_beside(Path(detections)) if detections else None
        # The marks must mean what the detections do.
        marking = model.settings.marking if model else record and record.model.settings.marking
        mark_options = mark_options.or_marking(marking or settings.marking)
        super().__init__(History(self.path, images, [] if marks is None else marks, mark_options), settings)
        self.was_resumed = self._history.was_resumed
        self._run = GivenRun(Path(detections).parent, record) if detections and record else None
        self._given = read_detections(detections, self.images)
        self._engine = _Engine(Corrector(model, self.images) if model else None)
        self.threshold = model.threshold if model else float(self._given["score"].to_numpy().min(initial=0.5))
        if not model and record:
            self.threshold = record.counted_threshold or self.threshold  # The table may list lower scores.
        self._skipped: list[Place] = []
        self._latest: tuple[Notes, _Engine, pd.DataFrame] | None = None

    @property
    def has_model(self) -> bool:
        return self._engine.corrector is not None

    def set_type(self, place: Place, name: str | None) -> None:
        """Give the synapse at `place` a type, or none. Like the next three, it accepts a detection."""
        self._set_details(place, {"type": (name or "").strip()})

    def set_outline(self, place: Place, points_yx: Any) -> None:
        """(n, 2) points around the dense stain. If they end far from their start, they are a line."""
        path = np.array(points_yx, float).reshape(-1, 2)
        if len(path) < 2 or not np.isfinite(path).all() or not np.ptp(path, axis=0).any():
            raise InputError("an outline needs two or more points; drag around the synapse, or along it")
        self._set_details(place, {"outline": as_drawn(path)})

    def set_direction(self, place: Place, pre: Place, post: Place) -> None:
        """A point in the presynaptic neurite, and one in the postsynaptic."""
        size_nm = self.images[place.image].pixel_size_nm
        if (
            pre == post
            or max(math.dist(side[2:], place[2:]) for side in (pre, post)) * size_nm > MOST_PARTNER_NM / 2
        ):
            raise InputError(
                "a direction needs two points beside the synapse; drag across it, from pre to post"
            )
        self._set_details(place, dict(zip(PARTNER_COLUMNS, [*pre[1:], *post[1:]], strict=True)))

    def flip_direction(self, place: Place) -> None:
        shown = self.details_at(place)
        if shown is None or np.isnan(sides := sides_of(shown)[0]).any():
            raise InputError("there is no direction here to flip; draw one across the synapse")
        self._set_details(place, dict(zip(PARTNER_COLUMNS, sides[::-1].ravel(), strict=True)))

    def details(self, near: Place | None = None) -> pd.DataFrame:
        """Of the synapse marks and the shown detections: type, outline and partners. The user's own win.

        `near` keeps to the layers around a place, which is quicker.
        """
        found, live, marks = self.shown(), self._engine.candidates, self.marks
        if near is not None:
            reach = 2 * self._reach_nm / self.images[near.image].voxel_nm[0] if self.is_whole else 0
            found, points = (
                table[(table["image"] == near.image) & ((table["z"] - near.z).abs() <= reach)]
                for table in (found, marks.points)
            )
            marks = replace(marks, points=points)
        measured = live.details(found["id"].dropna()) if live else found[:0]
        found = pd.concat([found[found["id"].isna()], measured])
        return shown_details(self.images, marks, found, self._reach_nm, self.is_whole)

    def details_at(self, place: Place) -> pd.Series | None:
        return self._nearest(place, self.details(place), self._reach_nm)

    @property
    def type_names(self) -> list[str]:
        """Those of the marks and of the model."""
        known = self._engine.corrector.trained.model.type_names if self._engine.corrector else []
        return sorted({*known, *self.marks.details["type"].dropna()})

    def _set_details(self, place: Place, values: dict[str, Any]) -> None:
        mark, points = self._nearest(place, self.marks.synapses, self._reach_nm), self.marks.points
        if mark is None:
            points = self._points_with(self.detection_near(place) or place, True)
        own = points.index[-1] if mark is None else mark.name
        rows = self.marks.details.to_dict("index")
        rows[own] = rows.get(own, {}) | values
        self._accept(points, place, pd.DataFrame(list(rows.values()), index=list(rows)))

    def train(self, progress: Progress = silent) -> None:
        """Train afresh on all marks, and save the model at `model_path`. Call `detect` next."""
        corrector = self._engine.corrector
        detector = Detector.fit(
            self.images,
            self.marks,
            self.settings,
            mark_options=MarkOptions(marking=self._history.marking),
            weights=self._weights,
            stages=corrector.trained.model.stages if corrector else STANDARD_STAGES,
            device=self._device,
            progress=progress,
        )
        detector.save(self.model_path)
        self._history.keep()
        self._engine, self.threshold = _Engine(Corrector(detector, self.images)), detector.threshold
        self._history.marking = detector.settings.marking  # Decisions on its detections are of that kind.
        self._given = self._given[:0]

    def detect(self, around: Place | None = None, progress: Progress = silent) -> float:
        """Detect in the images, or in as much around a place as stays quick. Gives the share covered."""
        corrector = self._corrector()
        blocks = blocks_around(self.images, around or Place(0, 0, 0, 0), corrector.trained.settings)
        candidates = LiveDetections(corrector.trained, self.images, blocks, progress)
        corrector.corrected(self._history.notes)  # Describing many new marks belongs with the slow work.
        self._engine, self._skipped = _Engine(corrector, candidates), []
        return candidates.covered_share

    @property
    def detector(self) -> Detector:
        """The model with all corrections so far, at the present threshold."""
        return replace(self._corrector().corrected(self._history.notes), threshold=self.threshold)

    @property
    def detections(self) -> pd.DataFrame:
        """At any score, with the columns score, id and status: accepted, rejected or unreviewed."""
        notes, engine = self._history.notes, self._engine
        latest = self._latest
        if latest is None or latest[0] is not notes or latest[1] is not engine:
            latest = self._latest = notes, engine, self._score(notes, engine)
        return latest[2]

    def shown(self) -> pd.DataFrame:
        """The detections that reach the threshold and are not rejected."""
        found = self.detections
        return found[(found["score"] >= self.threshold) & (found["status"] != "rejected")]

    def detection_near(self, place: Place) -> Place | None:
        found = self._nearest(place, self.shown(), self._reach_nm)
        return None if found is None else Place.of(found)

    def score_at(self, place: Place) -> float | None:
        return next(iter(self._detection_at(place)["score"]), None)

    def queue(self) -> pd.DataFrame:
        """The unreviewed detections and near misses, the most informative first."""
        found = self.detections
        is_asked = (found["status"] == "unreviewed") & (found["score"] >= LOWEST_ASKED * self.threshold)
        return informative_first(self.images, found[is_asked], self.marks.points, self.is_whole)

    def next(self, skip: Place | None = None) -> Place | None:
        """The head of the queue. Skipped places come again only after all others."""
        if skip is not None:
            self._skipped = [*(place for place in self._skipped if place != skip), skip]
        turns = {place: turn for turn, place in enumerate(self._skipped, start=1)}
        places = map(Place.of, self.queue().head(len(turns) + 1).itertuples())
        return min(places, key=lambda place: turns.get(place, 0), default=None)

    def explain(self, place: Place, count: int = 3) -> list[Neighbour]:
        """The `count` nearest synapse examples, then as many of background. Each origin comes once."""
        live, ids = self._engine.candidates, self._detection_at(place)["id"].dropna()
        if live and len(ids):
            return self.detector.model.explain(live.vector(ids.iloc[0]), count)
        [(vectors, _)] = self._corrector().describe([place])
        return self.detector.model.explain(vectors[0], count)

    def place_of(self, origin: Origin) -> Place | None:
        """Where an example lies, if its image is open."""
        place = Place.of(by_number(self.images, pd.DataFrame([origin])).iloc[0])
        return place if place.image >= 0 else None

    def remove_example(self, origin: Origin) -> None:
        """Take an example out of the model, and the point that it came from out of the marks."""
        origins = self.detector.model.origins
        if not (origins["is_synapse"] == origin.is_synapse)[~comes_from(origins, origin)].any():
            raise InputError("this is the last example of its kind; mark others before you remove it")
        points = self.marks.points
        points = points[~comes_from(by_name(self.images, points), origin)]
        self._history.change(self.place_of(origin), points, removed=(*self._history.notes.removed, origin))

    def stage_points(self, place: Place) -> dict[str, np.ndarray]:
        """For each stage, the (m, 2) y and x that are left after it in the block that holds `place`."""
        return stage_points(self._corrector().trained.model, self.images, place)

    def results(self) -> pd.DataFrame:
        """The synapse marks, with a score of 1, and the unreviewed detections that reach the threshold."""
        return by_name(self.images, self._results().drop(columns="outline", errors="ignore"))

    def export_paths(self, folder: PathLike) -> list[Path]:
        """The table, the model, and each image's files in each export format."""
        return exporting.export_paths(Path(folder), self.images)

    def export(self, folder: PathLike, overwrite: bool = False) -> None:
        """Write `results`, the corrected model if there is one, and the tables of `detect` in a subfolder."""
        for path in self.export_paths(folder):
            check_output(path, self._inputs, overwrite)
        detector, live = self.detector if self.has_model else None, self._engine.candidates
        results, tables, run = self._results(), Path(folder, exporting.TABLES), self._run
        results = run.with_neuron_ids(results, self.images) if run else results
        exporting.write_points(Path(folder), self.images, results, detector)
        # A density needs all of an image searched: by the given run, or else in this review.
        try:
            if run:
                threshold = None if detector else self.threshold  # Another model's means nothing there.
                run.write_proofread(tables, self.marks, self.images, threshold, overwrite)
            elif detector and live and live.covered_share == 1:
                detect_to_folder(detector, self.images, tables, decisions=self.marks, overwrite=overwrite)
        except InputError as error:
            warnings.warn(f"the export has no new counts, since {error}", stacklevel=2)

    def _results(self) -> pd.DataFrame:
        marked = self.marks.synapses.assign(score=1.0, status="accepted")
        results = pd.concat([marked, self.shown().query("status == 'unreviewed'")])
        results = results[[*DETECTION_COLUMNS, "status"]].sort_values(list(Place._fields), ignore_index=True)
        details = self.details().drop_duplicates(list(Place._fields))
        details = details[[name for name in details if name in Place._fields or details[name].notna().any()]]
        return results.merge(
            details.astype(dict(results.dtypes[list(Place._fields)])), "left", list(Place._fields)
        )

    def _detection_at(self, place: Place) -> pd.DataFrame:
        found = self.detections
        return found[(found[list(Place._fields)] == list(place)).all(axis=1)]

    def _score(self, notes: Notes, engine: _Engine) -> pd.DataFrame:
        found = self._given.assign(id=pd.Series(dtype="Int64"))
        if engine.corrector and engine.candidates:
            live = engine.candidates.detections(engine.corrector.corrected(notes).model)
            found = pd.concat([found[~in_blocks(found, engine.candidates.blocks)], live], ignore_index=True)
        is_rejected = nearest(
            self.images, found, notes.marks.background, self._same_nm, self.is_whole
        ).is_found
        is_accepted = nearest(
            self.images, found, notes.marks.synapses, self._reach_nm, self.is_whole
        ).is_found
        status = np.select([is_rejected, is_accepted], ["rejected", "accepted"], "unreviewed")
        return found.assign(status=status)

    def _corrector(self) -> Corrector:
        if self._engine.corrector is None:
            raise InputError("there is no model yet; mark some synapses and train, or open one with --model")
        return self._engine.corrector
