"""The options that all benchmarks share, and their tables, which `--write` puts into the manual.

A page marks the place of a table with `<!-- table: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]


def parser_for(description, parts=(), seeds=None):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if parts:
        parser.add_argument(
            "parts", nargs="*", choices=parts, metavar="PART", help=f"any of {', '.join(parts)}"
        )
    if seeds:
        parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--write", action="store_true", help="put the tables into the manual")
    scratch = tempfile.TemporaryDirectory()
    parser.add_argument(
        "--keep", type=Path, default=scratch.name, help="a folder in which trained models are kept and reused"
    )
    parser.set_defaults(scratch=scratch)  # The folder lasts as long as the options do.
    warnings.filterwarnings("ignore", "light and dark")
    return parser


def markdown_table(rows):
    """Dictionaries -> a table with all of their keys."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(name, rows, options, adds=False):
    """Print a table, and write it if asked. If it `adds`, rows with another first cell stay."""
    print(f"{name}:", markdown_table(rows), "", sep="\n\n", flush=True)
    if not options.write:
        return
    if adds:
        rows = list({next(iter(row.values())): row for row in (*read_table(name), *rows)}.values())
    write_table(name, rows)
    write_table("headline", headline())


def _place(name):
    pattern = re.compile(rf"<!-- table: {name} -->\n(.*?)<!-- end -->", re.DOTALL)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if found := pattern.search(page.read_text(encoding="utf-8")):
            return page, found
    raise LookupError(f"no page has a place for the table {name}")


def read_table(name):
    lines = _place(name)[1][1].strip().splitlines()
    cells = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]


def write_table(name, rows):
    page, found = _place(name)
    text = f"{found.string[: found.start(1)]}{markdown_table(rows)}\n\n{found.string[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")


HEADLINE_SETS = {
    "vnc": "Profiles, fly",
    "epfl": "Profiles, rodent",
    "cortex": "Whole synapses, 9 nm pixels",
    "coarse": "Whole synapses, 24 nm pixels",
}
# Each row's figure, and the rows of the manual's tables that it comes from.
HEADLINE_ROWS = {
    "**synapse-detect**: average precision": ("AP", "Default"),
    "Its F1": ("F1", "Default"),
    "Its count over the true one": ("count", "Default"),
    "U-Net, pretrained in 2D and plain in 3D: average precision": ("AP", "U-Net", "3D U-Net"),
    "The 2D one with 8 views and our post-processing": (
        "AP",
        "U-Net with 8 views, layer agreement and fading",
    ),
    "Random forest, as in ilastik": ("AP", "Random forest"),
}


def headline():
    """The README's table, from those of the manual."""
    known = [*read_table("accuracy"), *read_table("volumes")]

    def cell(name, figure, *sources):
        cells = (row.get(f"{name} {figure}") for row in known if row[""] in sources)
        return next((f"{float(text.split()[0]):.2f}" for text in cells if text), "")

    return [
        {"": label} | {title: cell(name, *source) for name, title in HEADLINE_SETS.items()}
        for label, source in HEADLINE_ROWS.items()
    ]
