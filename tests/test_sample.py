import functools
import hashlib
import http.server
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from synapse_detect import open_images
from synapse_detect.quickstart import sample

PUBLISHED_HASHES, PUBLIC_URL = sample.HASHES, sample.BASE_URL


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """The folder of a loopback server that stands in for the public one in every test."""
    folder = tmp_path / "served"
    for kind in ("raw", "synapses"):
        (folder / "stack1" / kind).mkdir(parents=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(sample, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(sample, "HASHES", tmp_path / "hashes.tsv")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.fixture
def stack(served):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 40, 50), np.uint8)
    for z, layer in enumerate(pixels):
        mask = np.zeros_like(layer)
        mask[10 + z : 15 + z, 30:35] = 255
        tifffile.imwrite(served / f"stack1/raw/0{z}.tif", layer)
        Image.fromarray(mask).save(served / f"stack1/synapses/0{z}.png")
    rows = [
        (path.relative_to(served).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest())
        for path in sorted(served.rglob("*.*"))
    ]
    pd.DataFrame(rows, columns=["file", "sha256"]).to_csv(sample.HASHES, sep="\t", index=False)
    return pixels


def test_writes_a_calibrated_stack_with_marks_and_credit(stack, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, _ = run_cli("sample")
    assert code == 0 and "Gerhard" in out and "CC BY-NC-SA 3.0" in out
    (image,) = open_images("data/vnc/vnc.tif")
    assert (image.pixel_size_nm, image.section_thickness_nm) == pytest.approx((4.6, 50))
    assert np.array_equal(tifffile.imread("data/vnc/vnc.tif"), stack)
    assert pd.read_csv("data/vnc/marks.csv").values.tolist() == [["vnc.tif", z, 12 + z, 32] for z in range(3)]


def test_a_second_run_keeps_edited_marks_and_needs_no_download(stack, served, run_cli, tmp_path):
    marks = sample.download_sample(tmp_path).marks
    marks.write_text("edited")
    shutil.rmtree(served / "stack1")
    code, _, err = run_cli("sample", "-o", tmp_path)
    assert code == 1 and "--overwrite" in err and marks.read_text() == "edited"
    assert run_cli("sample", "-o", tmp_path, "--overwrite")[0] == 0
    assert len(pd.read_csv(marks)) == 3
    assert [path.read_text() for path in marks.parent.glob("kept-1/*")] == ["edited"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda path: path.write_bytes(b"other"), "SHA-256"), (lambda path: path.unlink(), "not be downloaded")],
)
def test_a_bad_download_is_one_line_and_is_not_kept(stack, served, run_cli, tmp_path, spoil, cause):
    spoil(served / "stack1/raw/01.tif")
    code, _, err = run_cli("sample", "-o", tmp_path / "data")
    assert code == 1 and cause in err and "01.tif" in err and err.count("\n") == 1
    assert [path.name for path in (tmp_path / "data").rglob("*") if path.is_file()] == ["00.tif"]


def test_the_real_first_layer_passes_its_published_hashes(served, reference_data, tmp_path):
    originals, table = reference_data / "data/originals", pd.read_csv(PUBLISHED_HASHES, sep="\t")
    sources = pd.read_csv(originals / "sources.tsv", sep="\t", index_col="url")["sha256"]
    assert len(table) == 40 and sources[PUBLIC_URL + table["file"]].tolist() == table["sha256"].tolist()
    first = table[table["file"].str.contains("/00.", regex=False)]
    first.to_csv(sample.HASHES, sep="\t", index=False)
    for name in first["file"]:
        shutil.copy(originals / name.replace("/", "-"), served / name)

    marks = pd.read_csv(sample.download_sample(tmp_path).marks)
    upper, lower = (pd.read_csv(reference_data / f"data/vnc/{half}.csv").query("z == 0") for half in "ab")
    expected = pd.concat([upper, lower.assign(y=lower["y"] + 620)])
    assert sorted(marks[["y", "x"]].values.tolist()) == sorted(expected[["y", "x"]].values.tolist())
