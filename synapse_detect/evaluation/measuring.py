"""Cross-validate the types, sizes and partners, on the held-out detections that hit a mark."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from synapse_detect.detection.candidates import OUTLINE_STEP_NM, measured
from synapse_detect.detection.measurements import outlines_nm, type_columns
from synapse_detect.detection.sizes import cut_sheets, lengths_nm
from synapse_detect.evaluation.nested import Fold
from synapse_detect.evaluation.stage_recall import is_accepted
from synapse_detect.geometry import polygons
from synapse_detect.training.details import details_nm, with_measurer

DICE_GRID_NM = 5.0


def measurements_table(fold: Fold) -> pd.DataFrame:
    """A row for each hit: what its mark says, beside what a model that has not seen the fold measures."""
    data, fit, box, embedded, by_k = fold.trial.held_out
    is_hit = is_accepted(fold) & fold.judged.ranking.is_hit
    rows, marks = fold.judged.rows[is_hit], fold.judged.claimed[is_hit]
    model, hits = (
        with_measurer(data, fit.model, [box])[0],
        embedded.take(torch.from_numpy(rows).to(data.marks.device)),
    )
    found = measured(model, data.scene, hits, by_k[fold.choice.k][rows])
    types, drawn_nm, to_pre_nm = details_nm(data, marks)
    from_mark_nm = (data.to_global(hits.centres) - data.to_global(data.marks[marks])).cpu().numpy()
    traced_nm = outlines_nm(found)
    if data.settings.is_whole:
        traced_nm = cut_sheets(found["outline"] * OUTLINE_STEP_NM, -from_mark_nm[:, 0] - found["below_nm"], 0)
    dice = [
        polygons.dice(drawn / DICE_GRID_NM, traced / DICE_GRID_NM)
        if drawn is not None and not polygons.is_line(drawn)
        else np.nan
        for drawn, traced in zip(drawn_nm, traced_nm + from_mark_nm[:, None, 1:], strict=True)
    ]
    facing = (-np.diff(found["partners_nm"].astype(float), axis=1)[:, 0] * to_pre_nm).sum(1)
    return (
        data.locate(data.marks[marks])
        .round(1)
        .assign(
            fold=fold.number + 1,
            marked_type=types.to_numpy(),
            type=type_columns(model, found)["type"],
            marked_length_nm=drawn_nm.map(polygons.drawn_length, na_action="ignore").to_numpy(float),
            length_nm=lengths_nm(traced_nm).astype(float),
            dice=np.array(dice, float),
            is_cut=found["is_cut"],
            partners_are_right=np.where(np.isnan(facing) | (not model.gives_partners), np.nan, facing > 0),
        )
    )


def measuring_results(folds: Sequence[Fold]) -> tuple[dict[str, float], dict[str, pd.DataFrame], list[str]]:
    """Figures, tables and warnings, of what the marks allow. `folds` are one repeat."""
    data, fit = folds[0].trial.held_out[:2]
    if data.given.details.empty or not data.settings.measure:
        return {}, {}, []
    model, notes = with_measurer(data, fit.model)
    table = pd.concat(map(measurements_table, folds), ignore_index=True)
    figures, tables = dict[str, float](), {"measurements": table}
    if len(typed := table[table["marked_type"].isin(model.type_names)]):
        # A fold that has too few marks of a type cannot give it, and that counts as a mistake.
        counts = pd.crosstab(typed["marked_type"], typed["type"].fillna(""))
        counts = counts.reindex(index=model.type_names, columns=model.type_names, fill_value=0)
        hits = typed["marked_type"].value_counts().reindex(model.type_names, fill_value=0)
        given = {f"as {name}": counts[name] for name in model.type_names}
        recall, ratio = np.diag(counts) / hits, counts.sum() / hits.where(hits > 0)
        tables["types"] = pd.DataFrame({"hits": hits, **given, "recall": recall, "count_ratio": ratio})
        tables["types"] = tables["types"].rename_axis("marked_type").reset_index()
        figures |= {"typed_hits": len(typed), "type_balanced_accuracy": float(recall.mean())}
    if len(sized := table[table["marked_length_nm"].notna() & ~table["is_cut"]]):
        figures |= {
            "outlined_hits": len(sized),
            "length_median_error": float((sized["length_nm"] / sized["marked_length_nm"] - 1).abs().median()),
            "length_ratio": float(sized["length_nm"].mean() / sized["marked_length_nm"].mean()),
            "dice": float(table["dice"].mean()),
        }
    if count := int(table["partners_are_right"].count()):
        figures |= {"directed_hits": count, "partners_right": float(table["partners_are_right"].mean())}
    return figures, tables, notes
