"""What can happen to an image of tissue: changes of the imaging, and things that lie beside or over it.

Each function takes float greys of 0 to 255, their pixel size and a random generator.
"""

from typing import NamedTuple

import cv2
import numpy as np


def blurred(layers, sigma_px):
    return np.stack([cv2.GaussianBlur(layer, (0, 0), sigma_px) for layer in layers])


def to_bytes(greys):
    return greys.round().clip(0, 255).astype(np.uint8)


def jpeg(layers, quality):
    coded = (
        cv2.imencode(".jpg", layer, [cv2.IMWRITE_JPEG_QUALITY, quality])[1] for layer in to_bytes(layers)
    )
    return np.stack([cv2.imdecode(content, cv2.IMREAD_GRAYSCALE) for content in coded])


def vignetted(layers, share):
    y, x = np.ogrid[-1 : 1 : layers.shape[1] * 1j, -1 : 1 : layers.shape[2] * 1j]
    return layers * (1 - (1 - share) * (y**2 + x**2) / 2)


IMAGING = {
    "Blur of 5 nm": lambda x, nm, random: blurred(x, 5 / nm),
    "Blur of 10 nm": lambda x, nm, random: blurred(x, 10 / nm),
    "Sharpened": lambda x, nm, random: 2 * x - blurred(x, 10 / nm),
    "Noise of half the deviation": lambda x, nm, random: x + random.normal(0, x.std() / 2, x.shape),
    "Gamma 1.6": lambda x, nm, random: 255 * (x / 255) ** 1.6,
    "Gamma 0.6": lambda x, nm, random: 255 * (x / 255) ** 0.6,
    "Inverted": lambda x, nm, random: 255 - x,
    "JPEG at quality 75": lambda x, nm, random: jpeg(x, 75),
    "Corners at 60% of the light": lambda x, nm, random: vignetted(x, 0.6),
}


def painted_out(layers, marks, nm, radius_nm=230):
    """With the greys around each mark spread over it."""
    cover = np.zeros_like(layers)
    for mark in marks.itertuples():
        cv2.circle(cover[mark.z], (round(mark.x), round(mark.y)), round(radius_nm / nm), 1, -1)
    filler = [
        cv2.inpaint(layer, mask, 3, cv2.INPAINT_TELEA)
        for layer, mask in zip(to_bytes(layers), to_bytes(cover), strict=True)
    ]
    return np.stack(filler)


class Spoiled(NamedTuple):
    """One layer, whose first pixel is still that of the tissue."""

    pixels: np.ndarray
    is_tissue: np.ndarray
    is_touched: np.ndarray


def grain(shape, sigma_px, random):
    values = random.normal(size=shape).astype(np.float32)
    values = cv2.GaussianBlur(values, (0, 0), sigma_px) if sigma_px else values
    return values / values.std()


def data_bar(layer, nm, random):
    """Text and rules on black, in the proportions of FEI's."""
    height, width = len(layer) * 58 // 884, layer.shape[1]
    bar = np.zeros((height, width), np.uint8)
    for row, text in enumerate(
        ["HV 5.00 kV | curr 0.17 nA | WD 4.1 mm", "det TLD | mag 35 000 x | HFW 5.92 um"]
    ):
        cv2.putText(
            bar,
            f"{text} | " * 4,
            (4, height * (4 + 5 * row) // 10),
            0,
            height / 75,
            255,
            max(1, height // 40),
        )
    cv2.rectangle(bar, (0, 0), (width - 1, height - 1), 255, max(1, height // 50))
    is_bar = np.indices((len(layer) + height, width))[0] >= len(layer)
    return Spoiled(np.vstack([layer, bar]), ~is_bar, is_bar)


def bands(layer, nm, width_nm, share):
    y, x = np.indices(layer.shape) * nm
    return (0.8 * x + 0.6 * y + 300 * np.sin(y / 1500) - 4000) % (width_nm / share) < width_nm


def folds(layer, nm, random, width_nm=1000):
    is_fold = bands(layer, nm, width_nm, 0.08)
    return Spoiled(np.where(is_fold, 0.15 * layer, layer), ~is_fold, is_fold)


def resin_grey(layer, random):
    return min(np.percentile(layer, 99), 240) + 0.1 * layer.std() * grain(layer.shape, 0, random)


def cracks(layer, nm, random):
    is_crack = bands(layer, nm, 400, 0.08)
    return Spoiled(np.where(is_crack, resin_grey(layer, random), layer), ~is_crack, is_crack)


def resin(layer, nm, random, tissue_share=1 / 3):
    """Around a disc of tissue."""
    y, x = np.indices(layer.shape) - np.array(layer.shape)[:, None, None] / 2
    is_resin = np.pi * (y**2 + x**2) > tissue_share * layer.size
    return Spoiled(np.where(is_resin, resin_grey(layer, random), layer), ~is_resin, is_resin)


def cell_bodies(layer, nm, random):
    """Pale and finely grained, over half of the layer."""
    field = cv2.resize(grain((64, 64), 64 * 1500 / nm / len(layer), random), layer.shape[::-1])
    is_body = field > np.median(field)
    body = layer.mean() + layer.std() * (0.9 + 0.35 * grain(layer.shape, 10 / nm, random))
    return Spoiled(np.where(is_body, body, layer), np.ones_like(is_body), is_body)


def tile_steps(layer, nm, random, tile_nm=4000):
    y, x = (np.indices(layer.shape) * nm // tile_nm).astype(int)
    steps = random.choice([-0.5, 0.5], (y.max() + 1, x.max() + 1))[y, x]
    return Spoiled(layer + steps * layer.std(), y >= 0, y < 0)


def drawn_over(layer, cover, grey):
    cover = cv2.GaussianBlur(cover, (0, 0), 1.5)
    return Spoiled(layer + cover * (grey - layer), cover >= 0, cover > 0.5)


def dirt(layer, nm, random):
    cover = np.zeros(layer.shape, np.float32)
    for y, x in random.integers(layer.shape, size=(60, 2)).tolist():
        axes = (random.uniform(40, 150) * random.uniform(0.7, 1.3, 2) / nm).astype(int).tolist()
        cv2.ellipse(cover, (x, y), axes, random.uniform(0, 180), 0, 360, 1, -1)
    return drawn_over(layer, cover, 0.15 * layer)


def myelin(layer, nm, random):
    cover = np.zeros(layer.shape, np.float32)
    for y, x in random.integers(layer.shape, size=(25, 2)).tolist():
        axes = (random.uniform(400, 900, 2) / nm).astype(int).tolist()
        cv2.ellipse(cover, (x, y), axes, random.uniform(0, 180), 0, 360, 1, int(random.uniform(60, 160) / nm))
    return drawn_over(layer, cover, np.percentile(layer, 0.5) + 0.15 * (layer - layer.mean()))


SURROUNDINGS = {
    "A data bar": data_bar,
    "Folds 1 µm wide": folds,
    "Folds 0.4 µm wide": lambda *given: folds(*given, 400),
    "Cracks 0.4 µm wide": cracks,
    "Two thirds resin": resin,
    "Nine tenths resin": lambda *given: resin(*given, 0.1),
    "Half cell bodies": cell_bodies,
    "Steps between camera tiles": tile_steps,
    "60 specks of dirt": dirt,
    "25 rings of myelin": myelin,
}
