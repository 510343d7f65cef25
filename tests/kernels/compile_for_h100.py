"""Call each CUDA body through Triton's own launcher, but only compile, for sm_90. Needs no GPU.

`test_compile.py` runs this in a process of its own, because the interpreter cannot be switched off.
"""

import json
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from synapse_detect.kernels import cuda

binaries = defaultdict(set)


def compile_instead_of_running(kernel, *arguments, grid, warmup):
    compiled = run(kernel, *arguments, grid=grid, warmup=True)
    binaries[kernel.__name__].add(compiled.asm["cubin"])
    for kind, value in zip(compiled.src.signature.values(), arguments, strict=True):
        assert kind != "i32" or abs(value) < 2**31, f"{kernel.__name__} cannot take {value}"


def call_each_body(count, height, width, small):
    layers, points = torch.zeros(count, height, width), torch.zeros(count, 3)
    for dtype in (torch.bool, torch.uint8, torch.uint16, torch.int16, torch.float32, torch.float64):
        cuda.shrink(layers.to(dtype), small)
    cuda.constant_runs(layers, height)
    cuda.standardise(layers, torch.zeros(count, 2, 3), small)
    cuda.relight(layers, torch.zeros(count, 2, height, width), small, small)
    cuda.cell_moments(layers, count)
    cuda.cell_greys(layers, count)
    cuda.blur(layers, small)
    for rational in (False, True):
        cuda.diffuse(layers, 1, small, 0.2, rational)
    cuda.scale_space_extrema(torch.zeros(count, count + 2, height, width), small, small)
    cuda.climb(layers, points, torch.zeros(15, 15), count, small)
    for dtype in (torch.float32, torch.int8):
        cuda.sample_patches(layers.to(dtype), points, torch.zeros(count, 2, 2), width)
    ends = torch.zeros(count, 2, dtype=torch.int32)
    cuda.sample_cubes(layers, points, torch.zeros(count, 3, 3), ends, (count, height, width))


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
run, triton.JITFunction.run = triton.JITFunction.run, compile_instead_of_running
for sizes in ((1, 1, 1, 1), (16, 32, 64, 2), (3, 37, 21, 1.7)):
    call_each_body(*sizes)
print(json.dumps({name: len(variants) for name, variants in binaries.items()}))
