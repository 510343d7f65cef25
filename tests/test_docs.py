"""The manual's examples run, its links lead somewhere, and what is generated is current.

`python -m tests.test_docs` rewrites the settings page and the tutorials' notebooks.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import tifffile
from nbclient import NotebookClient
from pydantic import BaseModel

from synapse_detect import InputError, Settings
from synapse_detect.config import PRESETS
from synapse_detect.model import fitting, slimming
from synapse_detect.model.pretrained import download
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorial-*.md"))
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
TRAIN_BRIEFLY = """
from synapse_detect.model import fitting, slimming
slimming.PATCHES = 32

def briefly(scene, labelled, settings, *others, fit=fitting.train_encoder):
    return fit(scene, labelled, settings.model_copy(update={"steps": 40}), *others)

def from_few(*arguments, fit=fitting.fit_examples):
    return fit(*arguments[:-1], 100)

fitting.train_encoder, fitting.fit_examples, fitting.DIRT_EXAMPLES = briefly, from_few, 8
"""
# A notebook's `!` starts another process, and does not stop at an error.
COMMANDS_IN_THE_KERNEL = """
import shlex
from synapse_detect.cli import app
from synapse_detect.model import voter_training, whole_fitting
def run(line):
    assert not app(shlex.split(line)[1:], standalone_mode=False)
def voter(volume, labelled, frames, settings, *others):
    settings = settings.model_copy(update={"steps": 80})
    return voter_training.train_voter(volume, labelled, frames, settings, *others)
get_ipython().system = run
whole_fitting.train_encoder, whole_fitting.train_voter, whole_fitting.BACKGROUND_SITES = briefly, voter, 100
whole_fitting.MOST_SYNAPSE_SITES = 80
"""
SETTINGS_HEAD = """# Settings

`--config FILE.toml` changes any setting for `train` and `evaluate`. A model keeps the settings that it was
trained with. Lengths are in nanometres, and brightness in standard deviations of the tissue.

```toml
seed = 1

[cluster]
method = "farthest-point"
distance_nm = 315
```

In Python, the same is `Settings().changed({"seed": 1, "cluster": {...}})`. [Method](method.md) explains the
stages. Brackets give a preset's own value.

| Setting | Default | Meaning |
|---|---|---|
"""


def settings_page():
    def rows(group, presets, prefix):
        for name, field in type(group).model_fields.items():
            value = getattr(group, name)
            theirs = {preset: getattr(other, name) for preset, other in presets.items()}
            if isinstance(value, BaseModel):
                yield from rows(value, theirs, f"{prefix}{name}.")
                continue
            shown = "unset" if value is None else f"`{json.dumps(value)}`"
            shown += "".join(f" ({key}: `{json.dumps(own)}`)" for key, own in theirs.items() if own != value)
            choices = [
                choice for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)
            ]
            meaning = field.description + (f". One of `{'`, `'.join(choices)}`" if choices else "")
            yield f"| `{prefix}{name}` | {shown} | {meaning} |\n"

    return SETTINGS_HEAD + "".join(rows(Settings(), {name: Settings.preset(name) for name in PRESETS}, ""))


def examples(page):
    blocks = re.findall(
        r"(<!-- not run -->\n)?```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S
    )
    return [(language, code) for is_skipped, language, code in blocks if not is_skipped]


def notebook_of(tutorial):
    text = re.sub(
        r"The \[notebook\]\S+\s+has the same steps, and the\s",
        "See the ",
        tutorial.read_text(encoding="utf-8"),
    )
    text = re.sub(
        r"\]\((?=[\w-]+\.md)", "](../docs/", text.replace("(glossary.md) the", "(glossary.md) for the")
    )
    cells = []
    for part in re.split(r"(```\w+\n.*?)```", text, flags=re.S):
        language, _, code = part.removeprefix("```").strip().partition("\n")
        if part.startswith("```"):
            cells.append(nbformat.v4.new_code_cell("!" * (language == "sh") + re.sub(r"\\\n\s*", "", code)))
        elif part.strip():
            cells.append(nbformat.v4.new_markdown_cell(part.strip()))
    for number, cell in enumerate(cells):
        cell.id = str(number)
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def notebook_path(tutorial):
    return ROOT / "notebooks" / tutorial.with_suffix(".ipynb").name


def write_stack(path, pixels, size_nm):
    metadata = {"axes": "ZYX", "unit": "nm", "spacing": 50}
    tifffile.imwrite(path, pixels, imagej=True, resolution=(1 / size_nm,) * 2, metadata=metadata)


@pytest.fixture
def pretrained_weights():
    try:
        download()
    except InputError:
        pytest.skip("needs the pretrained weights")


@pytest.fixture
def user_folder(tmp_path, monkeypatch, model_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_path, "model.safetensors")
    for seed, folder in enumerate(("new-images", "images")):
        pixels, marks = synthetic_tissue(seed, 640, 640, layers=2)
        Path(folder).mkdir()
        write_stack(f"{folder}/s1.tif", pixels, PIXEL_SIZE_NM)
    pd.DataFrame(marks, columns=["z", "y", "x"]).assign(image="s1.tif").to_csv("marks.csv", index=False)
    for name in ("train_encoder", "fit_examples", "DIRT_EXAMPLES"):
        monkeypatch.setattr(fitting, name, getattr(fitting, name))  # so that it is put back
    monkeypatch.setattr(slimming, "PATCHES", slimming.PATCHES)
    exec(TRAIN_BRIEFLY, {})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in TUTORIALS], ids=lambda page: page.name
)
def test_the_examples_run(page, user_folder, pretrained_weights, run_cli):
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "synapse-detect"
            status, _, error = run_cli(*arguments)
            assert status == 0, f"{line}\n{error}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == settings_page()


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda page: page.name)
def test_each_tutorials_notebook_is_current(tutorial):
    assert nbformat.read(notebook_path(tutorial), as_version=4).cells == notebook_of(tutorial).cells


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebooks_are_stored_clean_and_run(path, tmp_path, request, pretrained_weights):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        if "download_sample(" in cell.source:
            vnc = request.getfixturevalue("reference_data") / "data/vnc"
            write_stack(tmp_path / "vnc-b.tif", tifffile.imread(vnc / "b/vnc-b.tif")[:8], 4.6)
            pd.read_csv(vnc / "b.csv").query("z < 8").to_csv(tmp_path / "b.csv", index=False)
            cell.source = f"image_path, marks_path = 'vnc-b.tif', 'b.csv'{TRAIN_BRIEFLY}"
    if path.name.startswith("tutorial"):
        notebook.cells.insert(0, nbformat.v4.new_code_cell(TRAIN_BRIEFLY + COMMANDS_IN_THE_KERNEL))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


if __name__ == "__main__":
    (ROOT / "docs/settings.md").write_text(settings_page(), encoding="utf-8")
    for tutorial in TUTORIALS:
        nbformat.write(notebook_of(tutorial), notebook_path(tutorial))
