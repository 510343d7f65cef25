"""The examples that the classifier compares with, and where they came from."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.stages.layers import LIMIT, Scene

PICTURE_PX, PICTURE_NM_PER_PX = 72, 9.0


class Origin(NamedTuple):
    """Where an example came from: a file's name, and a point in that file. For a synapse, its mark."""

    image: str
    z: int
    y: float
    x: float
    is_synapse: bool


class Neighbour(NamedTuple):
    """An example that resembles a candidate."""

    origin: Origin
    distance: float
    picture: np.ndarray
    """A square of uint8 grey."""


class Examples(NamedTuple):
    """Row i of each tensor is example i."""

    vectors: Tensor
    """(n, rotations, d)"""
    is_synapse: Tensor
    pictures: Tensor
    """(n, PICTURE_PX, PICTURE_PX) uint8"""
    origins: Tensor
    """(n, 4): an index into `image_names`, then z, y and x."""
    image_names: tuple[str, ...]

    @classmethod
    def of(cls, origins: pd.DataFrame, vectors: Tensor, pictures: Tensor) -> "Examples":
        """`origins` has the columns of `Origin`."""
        numbers, names = pd.factorize(origins["image"])
        places = vectors.new_tensor(np.column_stack([numbers, origins[["z", "y", "x"]]]))
        is_synapse = torch.tensor(origins["is_synapse"].tolist(), device=vectors.device)
        return cls(vectors, is_synapse, pictures, places, tuple(names))

    def table(self) -> pd.DataFrame:
        """A row for each example, with the columns of `Origin`."""
        number, z, y, x = self.origins.cpu().double().numpy().T
        image = np.array(self.image_names, object)[number.astype(int)]
        columns = (image, z.astype(int), y.round(1), x.round(1), self.is_synapse.cpu().numpy())
        return pd.DataFrame(dict(zip(Origin._fields, columns, strict=True)))


def pictures(scene: Scene, points: Tensor) -> Tensor:
    """(m, 3) -> (m, PICTURE_PX, PICTURE_PX) uint8 patches for people to look at."""
    patches = scene.patches(points, PICTURE_PX, PICTURE_NM_PER_PX, torch.eye(2, device=points.device))
    return patches.mul_(220 / LIMIT).add_(140).clamp_(0, 255).byte()
