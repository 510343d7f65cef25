"""Fetch the ImageNet weights that the default features need."""

import os
from pathlib import Path

import safetensors.torch
from torch import Tensor

from synapse_detect.caches import writable_cache
from synapse_detect.errors import InputError
from synapse_detect.io.files import reading
from synapse_detect.model.resnet import fold_resnet18

# Wightman, Touvron and Jégou 2021, "ResNet strikes back". Apache-2.0.
REPOSITORY, REVISION = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
FILE = "model.safetensors"


def load_trunk_weights(path: str | Path | None = None) -> dict[str, Tensor]:
    """From `path`, or from the model hub by way of its cache."""
    path = path or download()
    with reading(path, "a safetensors file"):
        checkpoint = safetensors.torch.load_file(path)
    if "layer2.1.bn2.bias" not in checkpoint or "layer1.2.conv1.weight" in checkpoint:
        raise InputError(f"{path}: does not hold ResNet-18; give --weights the {FILE} of {REPOSITORY}")
    return fold_resnet18(
        {name: value.float() for name, value in checkpoint.items() if not name.startswith("layer4")}
    )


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
