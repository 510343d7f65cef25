"""The run of `detect` that a review was opened on, repeated so that the decisions count."""

import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect import __version__
from synapse_detect.batch.folder import JOURNAL
from synapse_detect.batch.run import detect_to_folder
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.boxes import in_boxes
from synapse_detect.io.marks.records import tidy_regions
from synapse_detect.io.run_record import RunRecord
from synapse_detect.io.segmentation import Segmentation
from synapse_detect.study.results import Results


class GivenRun(NamedTuple):
    folder: Path
    record: RunRecord

    def with_neuron_ids(self, results: pd.DataFrame, images: Sequence[Image]) -> pd.DataFrame:
        """Looked up afresh in the run's segmentation, since the user may have moved the partners."""
        if "pre_z" not in results or not (files := self._segmentation_files(images)):
            return results
        names = np.array([image.name for image in images])[results["image"]]
        found = Segmentation(files, images).with_ids(results[PARTNER_COLUMNS].assign(image=names))
        return results.join(found[["pre_id", "post_id"]])

    def write_proofread(
        self, folder: Path, marks: Marks, reviewed: Sequence[Image], threshold: float | None, overwrite: bool
    ) -> None:
        """All of its images, with its scores and its options; by default at its threshold."""
        run, results = self.folder, Results(self.folder)
        record = results.record
        has_scores = record.version == __version__ and (run / JOURNAL).is_file()
        detector = Detector.load(record.model.file) if has_scores and record.model.file else None
        if detector is None or detector.fingerprint != record.model.fingerprint:
            raise InputError(f"{run}: its model or its scores are gone; run detect with --decisions")
        images = open_images([results.image(number) for number in range(len(record.inputs))])
        numbers = {}
        for number, (image, facts) in enumerate(zip(images, record.inputs, strict=True)):
            image.group, image.animal, numbers[image.paths] = facts.group, facts.animal, number
        areas = [
            sorted({path for facts in record.inputs for path in (facts.area or {}).get(option, [])}) or None
            for option in ("within", "exclude")
        ]
        in_run = np.array([numbers.get(image.paths, -1) for image in reviewed])
        if (in_run < 0).any():
            raise InputError(f"{run}: was detected in other files than those of this review")
        points = marks.points.assign(image=in_run[marks.points["image"]])
        decisions = in_boxes(Marks(points, tidy_regions([]), marks.details, marking=marks.marking), images)
        if not folder.exists():
            folder.mkdir(parents=True)
            shutil.copyfile(run / JOURNAL, folder / JOURNAL)
        detect_to_folder(
            detector,
            images,
            folder,
            threshold or results.threshold,
            within=areas[0],
            exclude=areas[1],
            segmentation=self._segmentation_files(images),
            decisions=decisions,
            exports=record.exports,
            overwrite=overwrite,
        )

    def _segmentation_files(self, images: Sequence[Image]) -> dict[str, str] | None:
        """Of those images. None if the run had none, or if they can no longer be read."""
        ours = {tuple(map(str, image.paths)) for image in images}
        inputs = [facts for facts in self.record.inputs if facts.segmentation and tuple(facts.files) in ours]
        if not inputs:
            return None
        files = {name: path for facts in inputs for name, path in facts.segmentation_files.items()}
        try:
            if not files:
                raise InputError(f"{self.folder}: does not name the files of its segmentation")
            Segmentation(files, images)
        except InputError as error:
            warnings.warn(f"the export has no neuron ids, since {error}", stacklevel=1)
            return None
        return files
