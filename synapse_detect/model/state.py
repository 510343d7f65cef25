"""The parts of a model as a JSON record and named arrays, and back."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.model.embedder import Embedder
from synapse_detect.model.encoder import Encoder
from synapse_detect.model.examples import Examples
from synapse_detect.model.measurer import Measurer
from synapse_detect.model.projection import Projection
from synapse_detect.model.resnet import Trunk
from synapse_detect.model.synapse_types import Types
from synapse_detect.model.voter import Voter
from synapse_detect.model.whole import WholeEmbedder
from synapse_detect.stages.chain import Stages
from synapse_detect.stages.disk import distinct_rotations
from synapse_detect.stages.ribbons import Tracing

NUMBERS = ("passed_log_odds", "described_log_odds", "log_odds_gain")
MEASURER_TENSORS = ("usual_core", "sides")


def pack(
    embedder: Embedder, examples: Examples, measurer: Measurer
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    tensors = examples._asdict()
    tensors["vectors"] = examples.vectors[:, : distinct_rotations(embedder.settings.features)]
    record = {name: getattr(embedder, name) for name in NUMBERS}
    record["image_names"] = list(tensors.pop("image_names"))
    groups = {
        "first_pass": embedder.first_pass.state_dict() if embedder.first_pass else {},
        "network": embedder.network.state_dict() if embedder.network else {},
        "slim": embedder.slim.state_dict() if embedder.slim else {},
        "projection": embedder.projection._asdict() if embedder.projection else {},
        "estimator": {} if embedder.estimator is None else {"weight": embedder.estimator},
        "refiner": {} if embedder.refiner is None else {"weight": embedder.refiner},
        "examples": tensors,
        "measurer": {
            name: part for name in MEASURER_TENSORS if (part := getattr(measurer, name)) is not None
        },
    }
    record["measurer"] = {"tracing": measurer.tracing._asdict(), "radius_scale": measurer.radius_scale}
    if types := measurer.types:
        record["measurer"]["types"] = types.examples.to_dict("list")
        groups["types"] = {"weights": types.weights, "vectors": types.vectors}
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
    groups, features = _groups(arrays, device), settings.features
    network = (
        partial(Trunk.of, features) if features.kind == "pretrained" else Encoder(features.encoder).freeze
    )
    embedder = (WholeEmbedder if settings.is_whole else Embedder)(
        settings,
        stages,
        Encoder(settings.first_pass.encoder).freeze(groups["first_pass"]) if "first_pass" in groups else None,
        network(groups["network"]) if "network" in groups else None,
        Trunk.of(features, groups["slim"]) if "slim" in groups else None,
        Projection(**groups["projection"]) if "projection" in groups else None,
        groups.get("estimator", {}).get("weight"),
        groups.get("refiner", {}).get("weight"),
        **{name: record[name] for name in NUMBERS},
    )
    if isinstance(embedder, WholeEmbedder):
        voter = Voter(settings.whole.voter).freeze(groups["voter"])
        embedder = replace(embedder, voter=voter, discriminant=tuple(record["discriminant"]))
    examples = Examples(**groups["examples"], image_names=tuple(record["image_names"]))
    return embedder, examples._replace(vectors=embedder.in_all_rotations(examples.vectors))


def unpack_measurer(record: dict[str, Any], arrays: dict[str, np.ndarray], device: torch.device) -> Measurer:
    groups = _groups(
        {key: part for key, part in arrays.items() if key.startswith(("measurer/", "types/"))}, device
    )
    usual_core, sides = map(groups.get("measurer", {}).get, MEASURER_TENSORS)
    types = Types(pd.DataFrame(record["types"]), **groups["types"]) if "types" in record else None
    return Measurer(Tracing(**record["tracing"]), usual_core, record["radius_scale"], sides, types)


def _groups(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = torch.tensor(np.ascontiguousarray(array), device=device)
    return groups
