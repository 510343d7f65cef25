"""The parts of a model as a JSON record and named arrays, and back."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.model.embedder import Embedder
from synapse_detect.model.encoder import Encoder
from synapse_detect.model.examples import Examples
from synapse_detect.model.projection import Projection
from synapse_detect.model.resnet import Trunk
from synapse_detect.model.voter import Voter
from synapse_detect.model.whole import WholeEmbedder
from synapse_detect.stages.chain import Stages

NUMBERS = ("passed_log_odds", "described_log_odds", "log_odds_gain")


def pack(embedder: Embedder, examples: Examples) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    tensors = examples._asdict()
    record = {name: getattr(embedder, name) for name in NUMBERS}
    record["image_names"] = list(tensors.pop("image_names"))
    groups = {
        "first_pass": embedder.first_pass.state_dict() if embedder.first_pass else {},
        "network": embedder.network.state_dict() if embedder.network else {},
        "projection": embedder.projection._asdict() if embedder.projection else {},
        "estimator": {} if embedder.estimator is None else {"weight": embedder.estimator},
        "refiner": {} if embedder.refiner is None else {"weight": embedder.refiner},
        "examples": tensors,
    }
    if isinstance(embedder, WholeEmbedder) and embedder.voter:
        groups["voter"], record["discriminant"] = embedder.voter.state_dict(), list(embedder.discriminant)
    return record, {
        f"{group}/{name}": part.cpu().numpy()
        for group, parts in groups.items()
        for name, part in parts.items()
    }


def unpack(
    record: dict[str, Any],
    arrays: dict[str, np.ndarray],
    settings: Settings,
    stages: Stages,
    device: torch.device,
) -> tuple[Embedder, Examples]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = torch.tensor(np.ascontiguousarray(array), device=device)
    features = settings.features
    network = Trunk(features) if features.kind == "pretrained" else Encoder(features.encoder)
    embedder = (WholeEmbedder if settings.is_whole else Embedder)(
        settings,
        stages,
        Encoder(settings.first_pass.encoder).freeze(groups["first_pass"]) if "first_pass" in groups else None,
        network.freeze(groups["network"]) if "network" in groups else None,
        Projection(**groups["projection"]) if "projection" in groups else None,
        groups.get("estimator", {}).get("weight"),
        groups.get("refiner", {}).get("weight"),
        **{name: record[name] for name in NUMBERS},
    )
    if isinstance(embedder, WholeEmbedder):
        voter = Voter(settings.whole.voter).freeze(groups["voter"])
        embedder = replace(embedder, voter=voter, discriminant=tuple(record["discriminant"]))
    return embedder, Examples(**groups["examples"], image_names=tuple(record["image_names"]))
