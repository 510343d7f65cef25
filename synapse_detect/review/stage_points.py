"""What each stage of the method leaves around a place, to see where a synapse was lost."""

from collections.abc import Sequence

import numpy as np
import torch

from synapse_detect.detection.scenes import read_around
from synapse_detect.geometry.blocks import home_block
from synapse_detect.geometry.coordinates import corner_nm_to_px
from synapse_detect.geometry.frames import Frames
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.review.places import Place


def stage_points(model: Model, images: Sequence[Image], place: Place) -> dict[str, np.ndarray]:
    block = home_block(images, place, model.settings.grid)
    [(scene, layers)] = read_around(images, [block], model.settings, model.stages, model.device)
    funnel, frames = model.funnel(scene), Frames.of(images, [block], model.device)
    passed = funnel.candidates[model.embed(scene, funnel.candidates).ids]
    size_nm = images[place.image].pixel_size_nm

    def in_layer(points: torch.Tensor) -> torch.Tensor:
        """A volume is not searched in every layer, so those beside it count too."""
        is_near = (points[:, 0] - layers[block]).abs() <= 1
        return frames.in_cores(points[is_near] * points.new_tensor([0, 1, 1]))

    return {
        name: corner_nm_to_px(frames.in_image_nm(in_layer(part)).cpu().numpy(), size_nm)
        for name, part in (funnel._asdict() | {"first pass": passed}).items()
    }
