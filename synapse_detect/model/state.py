"""A model as a JSON record and named arrays, and back. docs/model-format.md describes both."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.model.core import Describer, Examples, Model
from synapse_detect.model.encoder import Encoder
from synapse_detect.model.projection import Projection
from synapse_detect.model.resnet import Trunk
from synapse_detect.stages.chain import Stages


def pack(model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    describer = model.describer
    record = {
        "settings": describer.settings.model_dump(),
        "swapped_stages": describer.stages.swapped(),
        "max_brightness": model.max_brightness,
        "passed_log_odds": model.passed_log_odds,
        "described_log_odds": model.described_log_odds,
        "log_odds_gain": describer.log_odds_gain,
        "image_names": list(model.image_names),
    }
    groups = {
        "first_pass": describer.first_pass.weights if describer.first_pass else {},
        "network": describer.network.weights if describer.network else {},
        "projection": describer.projection._asdict() if describer.projection else {},
        "estimator": {} if describer.estimator is None else {"weight": describer.estimator},
        "refiner": {} if describer.refiner is None else {"weight": describer.refiner},
        "examples": model.examples._asdict(),
    }
    arrays = {
        f"{group}/{name}": part.cpu().numpy()
        for group, parts in groups.items()
        for name, part in parts.items()
    }
    return record, arrays


def unpack(
    record: dict[str, Any], arrays: dict[str, np.ndarray], stages: Stages, device: torch.device
) -> Model:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = torch.tensor(np.ascontiguousarray(array), device=device)
    settings = Settings.model_validate(record["settings"])
    network: Trunk | Encoder | None = None
    if "network" in groups and settings.features.kind == "pretrained":
        network = Trunk(settings.features, groups["network"])
    elif "network" in groups:
        network = Encoder(settings.features.encoder, groups["network"])
    describer = Describer(
        settings,
        stages,
        Encoder(settings.first_pass.encoder, groups["first_pass"]) if "first_pass" in groups else None,
        network,
        Projection(**groups["projection"]) if "projection" in groups else None,
        record["log_odds_gain"],
        groups.get("estimator", {}).get("weight"),
        groups.get("refiner", {}).get("weight"),
    )
    examples = Examples(**groups["examples"])
    return Model(
        describer,
        record["max_brightness"],
        record["passed_log_odds"],
        record["described_log_odds"],
        examples,
        tuple(record["image_names"]),
    )
