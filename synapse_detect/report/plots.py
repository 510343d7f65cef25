"""The plots of an evaluation, as PNG."""

import io

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from synapse_detect.evaluation.metrics import METRIC_NAMES
from synapse_detect.evaluation.stage_recall import FARTHEST_NM

STAGE_NAMES = {
    "keypoints": "Keypoints",
    "filtered": "Dark keypoints",
    "converged": "Converged points",
    "candidates": "Candidates",
    "first_pass": "After the first pass",
    "detections": "Detections",
}
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#999999"  # Told apart with any colour vision.
BIN_NM = 20


def new_panels(
    rows: int, columns: int, size_inches: tuple[float, float], sharey: bool = True
) -> tuple[Figure, list[Axes]]:
    figure = Figure(size_inches, dpi=150, layout="tight")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=sharey, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
        panel.grid(axis="y", color="#eeeeee")
    return figure, panels


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def plot_sweep(sweep: pd.DataFrame) -> bytes:
    figure, panels = new_panels(1, len(METRIC_NAMES), (12, 3), sharey=False)
    best = sweep[sweep["recommended"]]
    for panel, (metric, name) in zip(panels, METRIC_NAMES.items(), strict=True):
        panel.errorbar(sweep["k"], sweep[metric], sweep[f"{metric}_sd"], fmt="o-", color=BLUE, ecolor=GREY)
        panel.plot(best["k"], best[metric], "D", color=ORANGE, markersize=8, zorder=3, label="recommended")
        panel.set(
            title=name,
            xlabel="Neighbours, k",
            ylim=(0, 2 if metric == "count_ratio" else 1.03),
            xticks=sweep["k"],
        )
    panels[-1].legend(loc="lower left", frameon=False)
    return _png(figure)


def plot_curve(curve: pd.DataFrame, headline: dict[str, float]) -> bytes:
    figure, (panel,) = new_panels(1, 1, (5, 3.8))
    panel.plot(curve["recall"], curve["precision"], color=BLUE)
    panel.plot(headline["recall"], headline["precision"], "D", color=ORANGE, label="at the thresholds tested")
    panel.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.03))
    panel.legend(loc="lower left", frameon=False)
    return _png(figure)


def plot_distances(distances: pd.DataFrame, match_nm: float) -> bytes:
    figure, panels = new_panels(2, 3, (10, 4.4))
    edges_nm = np.arange(0, FARTHEST_NM + 2 * BIN_NM, BIN_NM)
    for panel, (stage, name) in zip(panels, STAGE_NAMES.items(), strict=True):
        counts, _ = np.histogram(distances[f"{stage}_nm"].clip(upper=FARTHEST_NM), edges_nm)
        colours = np.where(edges_nm[:-1] < match_nm, BLUE, ORANGE)
        panel.bar(edges_nm[:-1], counts, 0.9 * BIN_NM, align="edge", color=colours)
        panel.set_title(name)
    panels[0].set_xticks([0, 100, 200, FARTHEST_NM + BIN_NM / 2], ["0", "100", "200", f"≥{FARTHEST_NM:.0f}"])
    panels[0].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    panels[4].set_xlabel("Distance from a mark to the nearest point (nm)")
    for panel in panels[::3]:
        panel.set_ylabel("Marks")
    return _png(figure)


def plot_learning_curve(curve: pd.DataFrame) -> bytes:
    figure, (panel,) = new_panels(1, 1, (5, 3.8))
    panel.errorbar(curve["training_marks"], curve["ap"], curve["ap_sd"], fmt="o-", color=BLUE, ecolor=GREY)
    panel.set(xlabel="Marks learned from", ylabel=METRIC_NAMES["ap"], xlim=(0, None), ylim=(0, 1.03))
    return _png(figure)


def plot_lengths(measurements: pd.DataFrame) -> bytes:
    figure, (panel,) = new_panels(1, 1, (5, 3.8))
    whole = measurements[~measurements["is_cut"]]
    panel.axline((0, 0), slope=1, color=GREY)
    panel.plot(whole["marked_length_nm"], whole["length_nm"], "o", color=BLUE, markersize=4)
    panel.set(xlabel="Drawn length (nm)", ylabel="Measured length (nm)", xlim=(0, None), ylim=(0, None))
    return _png(figure)
