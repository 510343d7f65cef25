"""The random-forest peer, after ilastik: 100 trees on multiscale filters, at every second pixel."""

import numpy as np
import torch
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

from benchmarks.peers.common import WORKING_NM, discs, marked_layers, peaks, rescale_points, working_layer

BACKGROUND_BEYOND_NM = 230
BACKGROUND_PER_SYNAPSE_PIXEL = 15


def pixel_features(layer):
    return multiscale_basic_features(layer, sigma_min=1, sigma_max=16)[::2, ::2]


class Forest:
    def fit(self, images, marks, seed):
        synapse, background = [], []
        for layers, points in marked_layers(images, marks):
            near, far = (
                discs(layers.shape, points) > 0,
                discs(layers.shape, points, BACKGROUND_BEYOND_NM) == 0,
            )
            for z, layer in enumerate(layers):
                features = pixel_features(layer)
                synapse.append(features[near[z, ::2, ::2]])
                background.append(features[far[z, ::2, ::2]])
        synapse = np.concatenate(synapse)
        count = BACKGROUND_PER_SYNAPSE_PIXEL * len(synapse)
        background = np.random.default_rng(seed).choice(np.concatenate(background), count)
        self.forest = RandomForestClassifier(100, min_samples_leaf=3, n_jobs=-1, random_state=seed)
        self.forest.fit(np.concatenate([synapse, background]), np.arange(len(synapse) + count) < len(synapse))
        return self

    def detect(self, image):
        """Rows of z, y, x, score."""
        found = []
        for z in range(image.shape[0]):
            layer = working_layer(image, z)
            features = pixel_features(layer)
            probability = self.forest.predict_proba(features.reshape(-1, features.shape[2]))[:, 1]
            found.append(
                peaks(torch.tensor(probability).float().view(1, *features.shape[:2]), z, 2 * WORKING_NM)
            )
        rows = np.concatenate(found) * (1, 2, 2, 1)
        rows[:, :3] = rescale_points(rows[:, :3], (image.shape[0], *layer.shape), image.shape)
        return rows
