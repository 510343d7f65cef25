"""What the CUDA bodies share."""

import inspect
import math
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from synapse_detect.caches import writable_cache

TILE_ROWS, TILE_COLUMNS = tl.constexpr(16), tl.constexpr(64)
LANES = tl.constexpr(256)
# Triton compiles and loads a kernel at its first launch, and does not guard that against other threads.
_launch_lock = threading.Lock()
# Set through the environment, which every release of Triton reads.
_usual_cache = os.path.expanduser(f"{os.getenv('TRITON_HOME', '~')}/.triton/cache")  # noqa: PTH111
os.environ["TRITON_CACHE_DIR"] = writable_cache(os.getenv("TRITON_CACHE_DIR") or _usual_cache)


def sizeless_kernel(body: Callable[..., None]) -> Any:
    """`triton.jit`, without its variants for integers that are 1 or a multiple of 16."""
    integers = [
        name for name, kind in inspect.get_annotations(body).items() if kind is int or kind is tl.int64
    ]
    return triton.jit(body, do_not_specialize=integers)


def launch(kernel: Any, programs: int, *arguments: Any) -> None:
    """Run on the current stream of the first argument's device. Outputs must be contiguous."""
    contiguous = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    with _launch_lock, torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*contiguous)


def launch_on_tiles(kernel: Any, source: Tensor, result: Tensor, *arguments: Any) -> Tensor:
    """Fill `result`, with one program for each tile of each of its planes."""
    *planes, height, width = result.shape
    tiles = math.ceil(height / TILE_ROWS.value) * math.ceil(width / TILE_COLUMNS.value)
    launch(kernel, math.prod(planes) * tiles, source, result, height, width, *arguments)
    return result


@triton.jit
def own_tile(height: int, width: int) -> Any:
    """This program's plane, rows and columns, their flat offsets, and which of them lie inside."""
    across, down = tl.cdiv(width, TILE_COLUMNS), tl.cdiv(height, TILE_ROWS)
    tile = tl.program_id(0)
    plane = (tile // (across * down)).to(tl.int64)
    y = tile // across % down * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    x = tile % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    return plane, y, x, (plane * height + y) * width + x, (y < height) & (x < width)
