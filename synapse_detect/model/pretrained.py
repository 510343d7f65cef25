"""The frozen network behind the default features, with its ImageNet weights."""

import os
import threading
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.caches import writable_cache
from synapse_detect.config import Settings
from synapse_detect.errors import InputError
from synapse_detect.io.files import reading
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.model.resnet import Trunk, fold_resnet18
from synapse_detect.model.slimming import slimmed
from synapse_detect.stages.chain import Stages
from synapse_detect.stages.layers import Scene

# Wightman, Touvron and Jégou 2021, "ResNet strikes back". Apache-2.0.
REPOSITORY, REVISION = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
FILE = "model.safetensors"


class Remembered:
    """A trunk's features in one scene, computed only once for each point."""

    def __init__(self, trunk: Trunk) -> None:
        self.trunk, self._lock = trunk, threading.Lock()
        self._known: tuple[Tensor, Tensor] | None = None

    def features(self, scene: Scene, points: Tensor, angles: Tensor) -> Tensor:
        """(m, views, d)."""
        keys, known = kernels.grid_keys(points, 0.1), self._known
        is_new = torch.ones_like(keys, dtype=torch.bool) if known is None else ~torch.isin(keys, known[0])
        new = keys[is_new], self.trunk.features(scene, points[is_new], angles[is_new])
        with self._lock:
            parts = [new] if self._known is None else [self._known, new]
            all_keys, order = torch.cat([part[0] for part in parts]).sort(stable=True)
            all_features = torch.cat([part[1] for part in parts])[order]
            if keys.is_cuda:
                torch.cuda.current_stream().synchronize()  # Other threads read these on their own streams.
            self._known = all_keys, all_features
        return all_features[torch.searchsorted(all_keys, keys)]


class Backbone(NamedTuple):
    """No mark has shaped these, so all folds share them."""

    full: Remembered
    slim: Remembered | None = None

    def for_another_scene(self) -> "Backbone":
        return Backbone(Remembered(self.full.trunk), self.slim and Remembered(self.slim.trunk))

    def with_slim(self, scene: Scene, keypoints: Tensor) -> "Backbone":
        if not len(keypoints):
            return self
        # On one thread, whose rounding does not depend on the number of cores.
        (slim,) = map_in_order(partial(slimmed, self.full.trunk, scene), [keypoints], keypoints.device)
        return self._replace(slim=Remembered(slim))


def load_backbone(
    settings: Settings, stages: Stages, path: str | Path | None, device: torch.device
) -> Backbone | None:
    """From `path`, or from the model hub by way of its cache. None for other kinds of features."""
    if settings.features.kind != "pretrained" or stages.features is not None:
        return None
    path = path or download()
    with reading(path, "a safetensors file"):
        checkpoint = safetensors.torch.load_file(path)
    if "layer2.1.bn2.bias" not in checkpoint or "layer1.2.conv1.weight" in checkpoint:
        raise InputError(f"{path}: does not hold ResNet-18; give --weights the {FILE} of {REPOSITORY}")
    weights = {name: part.to(device) for name, part in fold_resnet18(checkpoint).items()}
    return Backbone(Remembered(Trunk.of(settings.features, weights)))


def download() -> str:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    # A read-only cache may hold the weights already.
    is_cached = try_to_load_from_cache(REPOSITORY, FILE, revision=REVISION)
    cache = None if is_cached else writable_cache(constants.HF_HUB_CACHE)
    os.environ["HF_XET_CACHE"] = writable_cache(constants.HF_XET_CACHE)
    token = os.environ.get("HF_TOKEN") or False  # The weights are public, and home may not even be readable.
    try:
        return hf_hub_download(REPOSITORY, FILE, revision=REVISION, cache_dir=cache, token=token)
    except Exception as error:  # The hub's client passes on the errors of several network libraries.
        raise InputError(
            f"could not fetch {REPOSITORY} from huggingface.co ({type(error).__name__}); "
            f"pass its {FILE} with --weights, or use --features learned"
        ) from error
