"""Whether the marks lie on tissue, whether that is all there, and whether its layers line up."""

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.detection.scenes import read_scene
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.training.dataset import TrainingSet

# With more of the marks off the tissue, what was taken for resin or for text is how this tissue looks.
MOST_ASTRAY_SHARE, ALWAYS_ALLOWED_ASTRAY = 0.1, 2
# A user who skips half of the synapses still marks a third of them again in the next layer.
MIN_MARKS_TO_JUDGE_ALIGNMENT, CHANCE_CONTINUED = 20, 0.12


def absent_shares(data: TrainingSet) -> dict[str, float]:
    """For the images whose store lacks some of the chunks that were read, the share of those."""
    shares = (
        pd.DataFrame((data.images[block.image].name, _absent_share(data, block)) for block in data.blocks)
        .groupby(0)[1]
        .mean()
    )
    return shares[shares > 0].to_dict()


def _absent_share(data: TrainingSet, block: Block) -> float:
    return data.images[block.image].absent_share(
        data.settings.normalise.nm_per_px, block.z, *block.core_in_image
    )


def unsuited_rules(data: TrainingSet, astray: Tensor) -> dict[str, bool]:
    """The tissue settings that bring back enough of the marks that lie `astray`; none if those are few.

    A mark in a fold or under a scale bar is only left out. One on padding shows a mistake.
    """

    def still_astray(rules: dict[str, bool]) -> Tensor:
        settings, is_blank = (
            data.settings.changed({"tissue": rules}),
            torch.zeros_like(astray[:, 0], dtype=torch.bool),
        )
        for number in astray[:, 0].unique().long().tolist():
            tissue = read_scene(
                data.images, [data.blocks[number]], settings, data.stages, astray.device
            ).tissue
            is_blank |= (astray[:, 0] == number) & ~tissue.at(F.pad(astray[:, 1:], (1, 0)))
        return astray[is_blank]

    neither = {"empty": False, "graphics": False}
    if len(on_padding := still_astray(neither)):
        name, z, y, x = data.locate(on_padding[:1]).iloc[0]
        fix = "check that layers count from 0"
        if _absent_share(data, data.blocks[int(on_padding[0, 0])]):
            fix = "chunks are absent from its store there, so copy it again"
        raise InputError(
            f"{name}: {len(on_padding)} of the marks lie on padding, blank or pure noise, the first at "
            f"z {z}, y {y:.0f}, x {x:.0f}; {fix}, or remove those marks"
        )
    allowed = max(MOST_ASTRAY_SHARE * len(data.marks), ALWAYS_ALLOWED_ASTRAY)
    choices: list[dict[str, bool]] = [{}, {"graphics": False}, {"empty": False}]
    return next((rules for rules in choices if len(still_astray(rules)) <= allowed), neither)


def marks_line_up(data: TrainingSet) -> bool:
    """Whether the marks go on in the next marked layer. A fold alone holds too few synapses to tell."""
    marks, steps = data.to_global(data.marks), data.steps_of(data.marks)
    below = marks + F.pad(steps[:, None], (0, 2))
    below = below[(steps > 0) & torch.isin(below[:, 0], marks[:, 0]) & data.in_regions(below)]
    continued = nearest_within(below, marks, data.settings.select.agreement_radius_nm).is_found
    return len(below) < MIN_MARKS_TO_JUDGE_ALIGNMENT or float(continued.float().mean()) > CHANCE_CONTINUED
