"""What the dense peers share: the working scale, and peaks of a probability map as detections."""

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from synapse_detect import kernels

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


def peaks(probability, z, nm_per_px=WORKING_NM):
    """An (H, W) tensor -> (n, 4) rows of z, y, x, score at its local maxima."""
    reach = round(SUPPRESSION_NM / nm_per_px)
    smooth = kernels.blur(probability[None], SMOOTHING_NM / nm_per_px)
    if smooth.is_cuda:
        rows = F.max_pool2d(smooth, (2 * reach + 1, 1), 1, (reach, 0))
        highest = F.max_pool2d(rows, (1, 2 * reach + 1), 1, (0, reach))[0]
    else:
        highest = torch.from_numpy(cv2.dilate(smooth[0].numpy(), np.ones((2 * reach + 1,) * 2, np.uint8)))
    y, x = (smooth[0] >= highest.clamp_(min=LOWEST_PEAK)).nonzero().T
    return torch.column_stack([torch.full_like(y, z), y, x, smooth[0, y, x]]).double().cpu().numpy()
