"""What the dense peers share: the working scale, and peaks of a probability map as detections."""

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from synapse_detect import kernels
from synapse_detect.detection.scenes import read_blocks
from synapse_detect.geometry.blocks import Block, Span
from synapse_detect.kernels.pools import map_in_order

WORKING_NM = 9.2
DISC_RADIUS_NM = 65
SMOOTHING_NM = 25
SUPPRESSION_NM = 120
LOWEST_PEAK = 0.01


def working_layer(image, z, nm_per_px=WORKING_NM):
    """Layer `z`, standardised, at about `nm_per_px`."""
    size = [round(side * image.pixel_size_nm / nm_per_px) for side in image.shape[:0:-1]]
    small = cv2.resize(image.read(z), size, interpolation=cv2.INTER_AREA).astype(np.float32)
    mean, deviation = cv2.meanStdDev(small)
    return (small - mean.item()) / (deviation.item() + 1e-6)


def working_layers(image, layers, device, nm_per_px=WORKING_NM):
    """The same for a range of layers, as a tensor. A GPU shrinks what the product's readers give it."""
    if device.type == "cpu":
        parts = map_in_order(lambda z: working_layer(image, z, nm_per_px), layers, device)
        return torch.from_numpy(np.stack(list(parts)))
    rows, columns = (Span(0, side, 0, side) for side in image.shape[1:])
    stored = torch.stack(read_blocks([image], [Block(0, z, rows, columns) for z in layers], 0, device))
    small = kernels.shrink(stored, max(nm_per_px / image.pixel_size_nm, 1))
    deviation, mean = torch.std_mean(small, (1, 2), keepdim=True)
    return (small - mean) / (deviation + 1e-6)


def marked_layers(images, marks):
    """For each image, its working layers and the (n, 3) marks in them."""
    for number, image in enumerate(images):
        layers = np.stack([working_layer(image, z) for z in range(image.shape[0])])
        points = marks.points[marks.points["image"] == number][["z", "y", "x"]].to_numpy(float)
        yield layers, rescale_points(points, image.shape, layers.shape)


def rescale_points(points_zyx, from_shape, to_shape):
    return (points_zyx + 0.5) * np.divide(to_shape, from_shape) - 0.5


def discs(shape, points_zyx, radius_nm=DISC_RADIUS_NM):
    target = np.zeros(shape, np.uint8)
    for z, y, x in np.rint(points_zyx).astype(int).tolist():
        cv2.circle(target[z], (x, y), round(radius_nm / WORKING_NM), 1, thickness=-1)
    return target


def peaks(probability, first_z=0, nm_per_px=WORKING_NM):
    """An (n, H, W) tensor -> (m, 4) rows of z, y, x, score at the local maxima of each layer."""
    reach = round(SUPPRESSION_NM / nm_per_px)
    smooth = kernels.blur(probability, SMOOTHING_NM / nm_per_px)
    if smooth.is_cuda:
        rows = F.max_pool2d(smooth, (2 * reach + 1, 1), 1, (reach, 0))
        highest = F.max_pool2d(rows, (1, 2 * reach + 1), 1, (0, reach))
    else:
        box = np.ones((2 * reach + 1,) * 2, np.uint8)
        highest = torch.from_numpy(np.stack([cv2.dilate(layer, box) for layer in smooth.numpy()]))
    z, y, x = (smooth >= highest.clamp_(min=LOWEST_PEAK)).nonzero().T
    return torch.column_stack([z + first_z, y, x, smooth[z, y, x]]).double().cpu().numpy()
