"""What the dense peers share: the working scale, and peaks of a probability map as detections."""

import cv2
import numpy as np

WORKING_NM = 9.2
DISC_RADIUS_NM = 65
SUPPRESSION_NM = 200


def to_working_scale(stack, pixel_size_nm):
    """(layers, H, W) stored pixels -> standardised float32 layers at about 9 nm per pixel."""
    size = [round(side * pixel_size_nm / WORKING_NM) for side in stack.shape[:0:-1]]
    layers = []
    for layer in stack:
        small = cv2.resize(layer, size, interpolation=cv2.INTER_AREA).astype(np.float32)
        mean, deviation = cv2.meanStdDev(small)
        layers.append((small - mean.item()) / (deviation.item() + 1e-6))
    return np.stack(layers)


def rescale_points(points_zyx, from_shape, to_shape):
    return (points_zyx + 0.5) * np.divide(to_shape, from_shape) - 0.5


def discs(shape, points_zyx, radius_nm=DISC_RADIUS_NM):
    target = np.zeros(shape, np.uint8)
    for z, y, x in np.rint(points_zyx).astype(int).tolist():
        cv2.circle(target[z], (x, y), round(radius_nm / WORKING_NM), 1, thickness=-1)
    return target


def peaks(probability, nm_per_px=WORKING_NM, floor=0.01):
    """(layers, H, W) map -> (n, 4) rows of z, y, x, score at its local maxima."""
    window = np.ones((2 * round(SUPPRESSION_NM / nm_per_px) + 1,) * 2, np.uint8)
    rows = []
    for z, layer in enumerate(probability):
        smooth = cv2.GaussianBlur(layer, (0, 0), 25 / nm_per_px)
        y, x = np.divmod(
            np.flatnonzero((smooth >= cv2.dilate(smooth, window)) & (smooth > floor)), layer.shape[1]
        )
        rows.append(np.column_stack([np.full(len(y), z), y, x, smooth[y, x]]))
    return np.concatenate(rows)
