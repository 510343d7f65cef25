"""Compare the detections of the GPU with those of the CPU.

python -m benchmarks.agreement [--model FILE] [--images PATH]. It fails if too few are the same.
"""

import argparse
import sys

import numpy as np
import pandas as pd

from synapse_detect import Detector, Settings
from synapse_detect.geometry.row_neighbours import nearest_row
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

SAME_WITHIN_NM = 30.0
MIN_AGREEMENT = 0.99


def agreement(one: pd.DataFrame, other: pd.DataFrame) -> float:
    """The share of all detections that have a twin in the other table. Two empty tables show nothing: 0."""
    rows = pd.concat([one, other])
    layers = rows.groupby(["image", "z"]).ngroup()
    points = np.column_stack([layers, rows[["y_nm", "x_nm"]]])
    first, second = points[: len(one)], points[len(one) :]
    twins = sum(
        nearest_row(a, b, SAME_WITHIN_NM).is_found.sum() for a, b in ((first, second), (second, first))
    )
    return float(twins / max(len(rows), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a trained model, in place of one trained on synthetic tissue")
    parser.add_argument("--images", help="an image or a folder, in place of synthetic tissue")
    options = parser.parse_args()
    if options.model:
        detector = Detector.load(options.model)
    else:
        settings = Settings().changed({"features": {"kind": "learned"}, "threshold": 0.5})
        detector = Detector.fit(*synthetic_tissue(0), settings, pixel_size_nm=PIXEL_SIZE_NM, device="cuda")
    images = options.images or synthetic_tissue(1, 2048, 2048, layers=2)[0]
    pixel_size_nm = None if options.images else PIXEL_SIZE_NM
    on_cpu, on_gpu = (
        detector.to(device).detect(images, pixel_size_nm=pixel_size_nm) for device in ("cpu", "cuda")
    )
    share = agreement(on_cpu, on_gpu)
    print(f"Model: {options.model or 'learned features, trained on synthetic tissue'}")
    print(f"Images: {options.images or 'synthetic, which is far easier than real tissue'}")
    print(f"Detections: {len(on_cpu)} on the CPU, {len(on_gpu)} on the GPU")
    print(f"The same within {SAME_WITHIN_NM:.0f} nm: {share:.2%} (needs {MIN_AGREEMENT:.0%})")
    sys.exit(share < MIN_AGREEMENT)


if __name__ == "__main__":
    main()
