"""An IMOD model: scattered points for each type, and a line from pre to post where those are known."""

from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, px_to_edge
from synapse_detect.io.images import Image

PARTNERS_OBJECT = "partners, pre to post"
SPHERE_NM = 60.0
NANOMETRES = -9  # IMOD's units are powers of ten.
COLOURS = [(1, 1, 0), (0, 1, 1), (1, 0, 1), (0, 1, 0), (1, 0.5, 0)]


def write_model(points: pd.DataFrame, image: Image, path: Path) -> None:
    from imodmodel import models

    def contour(places_zyx: np.ndarray) -> models.Contour:
        z, y, x = places_zyx.T
        y = image.frame_shape[0] - px_to_edge(y) if image.is_flipped_by_imod else px_to_edge(y)
        return models.Contour(header=models.ContourHeader(), points=np.column_stack([px_to_edge(x), y, z]))

    def part(name: str, contours: list[np.ndarray], is_scattered: bool) -> models.Object:
        flags = models.ObjectFlags(0)
        flags.open, flags.scattered = True, is_scattered
        header = models.ObjectHeader(name=name.encode()[:63].decode(errors="ignore"), flags=flags)
        header.pdrawsize = max(1, round(SPHERE_NM / image.pixel_size_nm)) * is_scattered
        colour = COLOURS[len(objects) % len(COLOURS)]
        return models.Object(color=colour, header=header, contours=list(map(contour, contours)))

    objects: list[models.Object] = []
    for name, own in points.groupby(points["type"].fillna("synapses")):
        objects.append(part(name, [own[["z", "y", "x"]].to_numpy(float)], is_scattered=True))
    if len(pairs := points[PARTNER_COLUMNS].dropna().to_numpy().reshape(-1, 2, 3)):
        objects.append(part(PARTNERS_OBJECT, list(pairs), is_scattered=False))
    thickness_nm, size_nm, _ = image.voxel_nm
    header = models.ModelHeader(name="synapse-detect", pixelsize=size_nm, units=NANOMETRES)
    header.zmax, (header.ymax, header.xmax) = image.shape[0], image.frame_shape
    header.zscale, header.flags = thickness_nm / size_nm, models.ModelFlags(0)
    header.flags.z_coordinates_start_from_negative_half = True
    models.ImodModel(header=header, objects=objects).to_file(path)
