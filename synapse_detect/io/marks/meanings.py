"""Applies the user's choice of what rectangles and counter types stand for."""

from dataclasses import replace

from synapse_detect.errors import InputError
from synapse_detect.io.marks.entries import BACKGROUND, RECTANGLE, REGION, SYNAPSE, Entries
from synapse_detect.io.options import MarkOptions


def with_meanings(entries: Entries, options: MarkOptions) -> Entries:
    """Leave only synapses, background points and regions."""
    return _with_rectangles(_with_types(entries, options), options)


def _with_types(entries: Entries, options: MarkOptions) -> Entries:
    table = entries.table.copy()
    is_open = table["counter"].notna() & (table["label"] == SYNAPSE)
    is_background = is_open & table["counter"].isin(options.background_types)
    table.loc[is_background, "label"] = BACKGROUND
    is_open &= ~is_background
    types = table.loc[is_open, "counter"].value_counts().sort_index()
    is_chosen = table["counter"].isin(options.synapse_types or types.index[: len(types) == 1])
    if is_open.any() and not (is_open & is_chosen).any():
        counts = ", ".join(f"{kind:g} ({count} marks)" for kind, count in types.items())
        raise InputError(
            f"{entries.source}: has the marker types {counts}; say which are synapses with --synapse-type"
        )
    if len(set(options.synapse_types)) > 1:
        is_nameless = is_open & (table["type"] == "")
        table.loc[is_nameless, "type"] = [f"type {number:g}" for number in table.loc[is_nameless, "counter"]]
    return replace(entries, table=table[is_chosen | ~is_open])


def _with_rectangles(entries: Entries, options: MarkOptions) -> Entries:
    table = entries.table.copy()
    is_rectangle = table["label"] == RECTANGLE
    if options.rectangles == "regions":
        table.loc[is_rectangle, "label"] = REGION
    elif options.rectangles == "synapses":
        table.loc[is_rectangle, "label"] = SYNAPSE
        table.loc[is_rectangle, "z"] += (table["depth"] - 1) // 2
        table.loc[is_rectangle, "y"] += (table["height"] - 1) / 2
        table.loc[is_rectangle, "x"] += (table["width"] - 1) / 2
    else:
        entries.refuse(
            is_rectangle,
            "is a rectangle, which may be a fully marked region or one synapse; "
            "pass --rectangles regions or --rectangles synapses",
        )
    return replace(entries, table=table)
