"""Speed and memory beside the peers, in one run on this machine. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.speed [PART...]
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pandas as pd
import torch

from benchmarks.peers import unet3d
from benchmarks.peers.common import working_layer
from benchmarks.peers.unet import UNet
from benchmarks.peers.unet3d import UNet3D
from benchmarks.reference import VARIABLE, reference_folder
from benchmarks.tables import parser_for, publish
from benchmarks.workloads import COMMAND, measure, write_texture
from synapse_detect import (
    Audit,
    Detector,
    ImageOptions,
    InputError,
    MarkOptions,
    Settings,
    Stages,
    cross_validate,
    detect_to_folder,
    open_images,
    read_marks,
    write_study_report,
)
from synapse_detect.batch.results import EXPORT_NAMES
from synapse_detect.detection import tiles
from synapse_detect.kernels.convolution import fastest_dtype
from synapse_detect.kernels.devices import choose_device
from synapse_detect.model import Model
from synapse_detect.model.embedder import Embedder
from synapse_detect.model.pretrained import download
from synapse_detect.stages.chain import STANDARD_STAGES
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume

ROUNDS = 3
# The steps of the 3D U-Net cost alike, so only some are timed.
TIMED_STEPS = 200
LAYER = (1, 2869, 4590)
MOSAIC = (1, 10_240, 10_240)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(*contestants, rounds=ROUNDS):
    """The best warm time of each. They take turns, so that a slow spell of the machine hits them alike."""
    return np.min([[seconds(work) for work in contestants] for _ in range(rounds + 1)][1:], axis=0)


def megapixels(images):
    return sum(math.prod(image.shape) for image in images) / 1e6


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder, self.device = options, folder, choose_device(options.device)
        self.unet = UNet(self.device)
        self.settings = Settings()
        self.data = reference_folder() / "data" if os.environ.get(VARIABLE) or not options.quick else None
        try:
            self.has_weights = bool(download())
        except InputError:
            print("Skipped for want of ResNet-18's weights: pretrained features, and the U-Net's training.\n")
            self.has_weights, self.settings = False, Settings().changed({"features": {"kind": "learned"}})
        if self.data:
            self.training = self.data / "vnc/a", self.data / "vnc/a.csv"
            self.texture = open_images(options.images or self.data / "vnc/unmarked.tif")[0]
        else:
            print("Trained on synthetic tissue.\n")
            pixels, marks = synthetic_tissue(layers=2)
            self.training = open_images(pixels, ImageOptions(PIXEL_SIZE_NM)), marks
            self.texture = open_images(options.images or self.training[0])[0]

    def fit(self, changes, training=None):
        settings = self.settings.changed(changes).changed({"threshold": 0.5})
        return Detector.fit(*training or self.training, settings, device=self.device)

    @functools.cached_property
    def default(self):
        return Detector.load(self.options.model, self.device) if self.options.model else self.fit({})

    @functools.cached_property
    def fast(self):
        return self.fit({"first_pass": Settings.preset("fast").first_pass.model_dump()})

    def image(self, name, shape, **details):
        path = self.folder / f"{name}.tif"
        return path if path.exists() else write_texture(path, self.texture, *shape, **details)

    def workloads(self):
        """Names, and files or arrays."""
        yield "mosaic of 105 Mpx", self.image("mosaic", MOSAIC)
        yield "stack of 20 × 1024², deflate", self.image("stack", (20, 1024, 1024), compression="zlib")
        if self.device.type == "cuda":
            layer = open_images(self.image("mosaic", MOSAIC))[0].read(0)
            yield (
                "10 mosaics in host memory",
                open_images([layer] * 10, ImageOptions(self.texture.pixel_size_nm)),
            )
        if self.options.quick:
            return
        yield "mosaic, 16 bits", self.image("mosaic16", MOSAIC, dtype=np.uint16)
        yield "layer of 4590 × 2869", self.image("layer", LAYER)
        yield "layer, 16 bits", self.image("layer16", LAYER, dtype=np.uint16)
        (self.folder / "many").mkdir(exist_ok=True)
        for number in range(200):
            self.image(f"many/{number}", (1, 768, 1024), first_layer=number)
        yield "folder of 200 × 1024 × 768", self.folder / "many"
        yield "one image of 1024²", self.image("small", (1, 1024, 1024))


def detect(bench):
    """Detection from Python, warm, with file reading. Mpx/s, over the U-Net's and over its best."""
    speeds = {}
    for name, source in bench.workloads():
        speeds[name] = megapixels(open_images(source)) / race(
            lambda source=source: bench.unet.detect_all(open_images(source)),
            functools.partial(bench.default.detect, source),
            functools.partial(bench.fast.detect, source),
        )
    best = max(unet for unet, *_ in speeds.values())
    for name, (unet, *ours) in speeds.items():
        default, fast = (f"{own:.0f} ({own / unet:.1f}×, {own / best:.1f}×)" for own in ours)
        yield {"Input": name, "U-Net": f"{unet:.1f}", "Default": default, "`--preset fast`": fast}


def volumes(bench):
    """Synapses in volumes, beside the 3D U-Net: Mpx/s, and the seconds of training."""
    if bench.data is None:
        pixels, marks = synthetic_volume()
        sets = {"synthetic": (images := open_images(pixels, ImageOptions(24, 40)), marks, images)}
    else:
        folders = (bench.data / name for name in ("cortex", "coarse"))
        sets = {
            at.name: (
                open_images(at / "b"),
                at / "b.csv",
                open_images(at / "a" if (at / "a").exists() else at / "b"),
            )
            for at in folders
            if at.exists()
        }

    def raced(name, detector, images):
        unet_s, ours_s = race(
            functools.partial(UNet3D(bench.device).detect, images[0]),
            functools.partial(detector.detect_synapses, images),
            rounds=1 if bench.device.type == "cpu" else ROUNDS,
        )
        size = megapixels(images)
        speeds = {
            "3D U-Net": f"{size / unet_s:.1f}",
            "Default": f"{size / ours_s:.1f} ({unet_s / ours_s:.1f}×)",
        }
        return {"Input": f"{name}, {size:.0f} Mpx"} | speeds

    for name, (images, marks, other_half) in sets.items():
        marks = read_marks(marks, images, MarkOptions(marking="synapses"))
        unet_s = seconds(functools.partial(UNet3D(bench.device).fit, images[0], marks, 0, TIMED_STEPS))
        started = time.perf_counter()
        detector = Detector.fit(images, marks, bench.settings, device=bench.device)
        train_s, unet_s = time.perf_counter() - started, unet_s * unet3d.STEPS / TIMED_STEPS
        detector.save(bench.options.keep / f"{name}-b-0-default.safetensors")  # as `benchmarks.volumes` would
        training_s = {
            "Its training, s": f"{unet_s:.0f}",
            "Ours, s": f"{train_s:.0f} ({train_s / unet_s:.2f} of it)",
        }
        yield raced(name, detector, other_half) | training_s
    if bench.data and (epfl := bench.data / "epfl").exists():
        detector = bench.fit({}, (epfl / "a", epfl / "a.csv"))
        yield raced("epfl's volume, by a model of profiles", detector, open_images(epfl / "volume.tif"))


def commands(bench):
    """Detection as a fresh process, start-up included. Seconds, and peak memory."""
    model = bench.folder / "default.safetensors"
    bench.default.save(model)
    device = ("--device", bench.device)
    for number, (name, source) in enumerate(bench.workloads()):
        if isinstance(source, Path):
            unet = measure(sys.executable, "-m", "benchmarks.peers.unet", source, bench.device)
            ours = measure(*COMMAND, "detect", model, source, "-o", bench.folder / f"out{number}", *device)
            yield {
                "Input": name,
                "U-Net": f"{unet.wall_s:.1f} s, {unet.peak_mb:.0f} MB",
                "Default": f"{ours.wall_s:.1f} s ({unet.wall_s / ours.wall_s:.1f}×), {ours.peak_mb:.0f} MB",
            }
    small = ("detect", model, bench.image("small", (1, 1024, 1024)), *device, "-o")
    folders = (bench.folder / f"small{number}" for number in itertools.count())
    torch_s, small_s, help_s = race(
        lambda: measure(sys.executable, "-c", "import torch"),
        lambda: measure(*COMMAND, *small, next(folders)),
        lambda: measure(*COMMAND, "--help"),
    )
    yield {"Input": "`import torch`, best of three", "Default": f"{torch_s:.1f} s"}
    yield {"Input": "one image, likewise", "Default": f"{small_s:.1f} s ({small_s / torch_s:.2f}× that)"}
    yield {"Input": "`--help`", "Default": f"{help_s:.2f} s"}


def stages(bench):
    """Thread time of each stage on the mosaic, in milliseconds per input megapixel."""
    spent = collections.Counter()

    def timed(name, function):
        def run(*arguments, **keywords):
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            if bench.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            spent[name] += time.perf_counter() - started
            return result

        return run

    names = ("normalise", "smooth", "keypoints", "filter", "converge", "cluster", "classify", "select")
    model = bench.folder / "stages.safetensors"
    bench.default.save(model)
    detector = Detector.load(
        model, bench.device, Stages(**{name: timed(name, getattr(STANDARD_STAGES, name)) for name in names})
    )
    images = open_images(bench.image("mosaic", MOSAIC))
    with contextlib.ExitStack() as patches:
        for name, owner, attribute in (
            ("read", tiles, "read_blocks"),
            ("first pass", Embedder, "shortlist"),
            ("features", Embedder, "detection_vectors"),
            ("measure", Model, "measure"),
        ):
            patches.enter_context(mock.patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
        detector.detect(images)
        spent.clear()
        detector.detect(images)
    yield {name: f"{time_s * 1e3 / megapixels(images):.2f}" for name, time_s in spent.items()}


def candidates(bench):
    """From the layer to candidates, against OpenCV's default SIFT detection at 9 nm per pixel. Mpx/s."""
    images = open_images(bench.image("layer", LAYER))
    grey = cv2.normalize(working_layer(images[0], 0), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)

    embed = Embedder.embed
    with mock.patch.object(Embedder, "embed", lambda self, scene, points: embed(self, scene, points[:0])):
        sift_s, ours_s = race(lambda: cv2.SIFT_create().detect(grey), lambda: bench.default.detect(images))
    size = megapixels(images)
    yield {
        "OpenCV SIFT": f"{size / sift_s:.0f}",
        "candidates": f"{size / ours_s:.0f} ({sift_s / ours_s:.0f}×)",
    }


def training(bench):
    """Training and evaluation on one half. Seconds."""
    images = open_images(bench.training[0])
    marks = read_marks(bench.training[1], images)
    bench.fit({})
    unet_s = seconds(lambda: UNet(bench.device).fit(images, marks, 0)) if bench.has_weights else math.nan
    arguments = (images, marks, bench.settings)
    times_s = {
        "Python": [
            seconds(functools.partial(work, *arguments, device=bench.device))
            for work in (Detector.fit, cross_validate)
        ]
    }
    if isinstance(bench.training[0], Path):
        shared = (bench.training[0], "--marks", bench.training[1], "--device", bench.device, "-o")
        times_s["command line"] = [
            measure(*COMMAND, name, *shared, bench.folder / name).wall_s for name in ("train", "evaluate")
        ]
    for name, (train_s, evaluate_s) in times_s.items():
        yield {
            "Through": name,
            "U-Net training": f"{unet_s:.0f}",
            "train": f"{train_s:.1f} ({unet_s / train_s:.1f}× faster)",
            "evaluate": f"{evaluate_s:.1f} ({evaluate_s / train_s:.1f}× train)",
        }


def variants(bench):
    """Each variant: one fit with a given threshold, detection, and what ten times the input costs."""
    (source,), marks = open_images(bench.training[0]), pd.read_csv(bench.training[1])
    stack = np.stack([source.read(z) for z in range(source.shape[0])])
    options = ImageOptions(source.pixel_size_nm, source.section_thickness_nm)
    tenfold = (
        open_images([stack] * 10, options),
        pd.concat(marks.assign(image=str(copy)) for copy in range(10)),
    )
    small, large = (open_images(bench.image(f"side{side}", (1, side, side))) for side in (2400, 7590))
    changes = {
        method: {"cluster": {"method": method}}
        for method in ("complete", "farthest-point", "mean", "weighted-mean")
    }
    changes |= {kind: {"features": {"kind": kind}} for kind in ("learned", "disk")}
    for name, change in (changes | {"classic": Settings.preset("classic").model_dump()}).items():
        started = time.perf_counter()
        detector = bench.fit(change)
        fit_s = time.perf_counter() - started
        more_marks_s = seconds(functools.partial(bench.fit, change, tenfold))
        detector.detect(small)
        small_s, large_s = (seconds(functools.partial(detector.detect, images)) for images in (small, large))
        yield {
            "Variant": name,
            "fit, s": f"{fit_s:.1f}",
            "10× the marks": f"{more_marks_s / fit_s:.1f}×",
            "detect, Mpx/s": f"{megapixels(large) / large_s:.0f}",
            "10× the pixels": f"{large_s / small_s:.1f}×",
            "Model, MB": f"{sum(part.nbytes for part in detector.model.state()[1].values()) / 1e6:.0f}",
        }


def growth(bench):
    """What follows detection, for a stack of 20 layers and for one of 200. Seconds."""
    times_s = collections.defaultdict(list)
    for layers in (2, 20, 200):  # The first only warms up.
        stack, folder = bench.image(f"deep{layers}", (layers, 1024, 1024)), bench.folder / f"grown{layers}"
        run = functools.partial(detect_to_folder, bench.default, stack, folder, overwrite=True)

        def audit(folder=folder):
            session = Audit(folder)
            while session.question() is not None:
                session.answer(1)

        steps = {"`detect`": run, "Its tables, from the scores": run}
        steps |= {"`audit`, 300 draws": audit, "`report`": functools.partial(write_study_report, folder)}
        steps |= {
            f"The tables with `--export {name}`": functools.partial(run, exports=[name])
            for name in EXPORT_NAMES
        }
        for name, work in steps.items():
            times_s[name].append(seconds(work))
    for name, (_, usual_s, tenfold_s) in times_s.items():
        yield {"Work": name, "21 Mpx, s": f"{usual_s:.2f}", "10× the layers": f"{tenfold_s / usual_s:.1f}×"}


QUICK_PARTS = ("detect", "stages", "training", "volumes")
PARTS = {
    part.__name__: part
    for part in (detect, volumes, commands, stages, candidates, training, variants, growth)
}


def main():
    parser = parser_for(__doc__, PARTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--quick", action="store_true", help="fewer inputs, and no need of the reference data"
    )
    parser.add_argument("--model", type=Path, help="in place of the default model")
    parser.add_argument("--images", type=Path, help="the texture to detect in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        on_gpu = bench.device.type == "cuda"
        name = torch.cuda.get_device_name(bench.device) if on_gpu else torch.backends.cpu.get_cpu_capability()
        threads, dtype = torch.get_num_threads(), fastest_dtype(bench.device)
        machine = {"Device": name, "Threads": threads, "Precision": dtype, "torch": torch.__version__}
        prefix = "gpu" if on_gpu else "speed"
        publish(f"{prefix}-machine", [machine], options)
        for part in options.parts or (QUICK_PARTS if options.quick else PARTS):
            publish(f"{prefix}-{part}", list(PARTS[part](bench)), options)


if __name__ == "__main__":
    main()
