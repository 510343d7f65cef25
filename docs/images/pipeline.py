"""Draw pipeline.png: python docs/images/pipeline.py"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from synapse_detect import Detector, Settings
from synapse_detect.stages.chain import make_scene
from synapse_detect.stages.layers import Layers
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

SIDE_PX = 260
detector = Detector.fit(
    *synthetic_tissue(0), Settings(threshold=0.5), pixel_size_nm=PIXEL_SIZE_NM, device="cpu"
)
model, pixels = detector.model, synthetic_tissue(5)[0]
scene = make_scene(Layers(torch.from_numpy(pixels), PIXEL_SIZE_NM), model.settings, model.stages)
funnel, found = model.funnel(scene), detector.detect(pixels, pixel_size_nm=PIXEL_SIZE_NM, outlines=True)
panels = {
    "1. Normalise": (scene.fine, None, 0),
    "2. Smooth": (scene.smoothed, None, 0),
    "3. Find keypoints": (scene.smoothed, funnel.keypoints, 5),
    "4. Converge and cluster": (scene.smoothed, funnel.candidates, 16),
    "5. Drop the unlikely": (scene.fine, model.embed(scene, funnel.candidates).centres, 16),
    "6. Classify and measure": (scene.fine, None, 0),
}
figure = Figure((9.6, 6.9), layout="constrained")
for axes, (title, (layers, points, size)) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
    side_nm, shown_nm = layers.pixels.shape[1] * layers.nm_per_px, SIDE_PX * PIXEL_SIZE_NM
    axes.imshow(layers.pixels[0], cmap="gray", vmin=-5, vmax=2.5, extent=(0, side_nm, side_nm, 0))
    if points is not None:
        axes.scatter(points[:, 2], points[:, 1], size, "deepskyblue", linewidths=0)
    axes.set(xlim=(0, shown_nm), ylim=(shown_nm, 0), xticks=[], yticks=[])
    axes.set_title(title, fontsize=11, loc="left")
for outline in found["outline"].dropna():
    axes.fill(*((outline[:, ::-1].T + 0.5) * PIXEL_SIZE_NM), fill=False, color="gold", linewidth=2)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
