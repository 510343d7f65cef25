import base64
import io
import tomllib
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from scipy.stats import binomtest

from synapse_detect import ImageOptions, InputError, evaluate, open_images, write_report
from synapse_detect.report import pictures
from synapse_detect.report.folder import FILES
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

NAME = "=<script>alert(1)<i>&amp;"
DISKS = '[first_pass]\nenabled = false\n[features]\nkind = "disk"\ndisk_px = 11\nrotations = 2\n'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def evaluation(quick_settings):
    """One synapse is left unmarked and one mark lies on nothing, so that every outcome occurs."""
    pixels, marks = synthetic_tissue(seed=0)
    marks = np.vstack([marks[1:], (0, 3, 3)])
    settings = quick_settings.changed(tomllib.loads(DISKS) | {"first_pass": {"encoder": {"steps": 20}}})
    options = {"folds": 3, "learning_curve": True, "shuffled_control": True, "device": "cpu"}
    return evaluate({NAME: pixels}, marks, settings, pixel_size_nm=PIXEL_SIZE_NM, **options)


@pytest.fixture(scope="module")
def report(evaluation, tmp_path_factory):
    return write_report(evaluation, tmp_path_factory.mktemp("report"))


def test_the_page_needs_no_other_file(report):
    tags = Page(report).tags
    addresses = [facts[key] for _, facts in tags for key in ("src", "href") if key in facts]
    assert len(addresses) > 20 and all(address.startswith("data:image/") for address in addresses)
    for address in addresses:
        Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).load()


def test_the_page_and_the_tables_hold_the_figures(report, evaluation):
    assert {path.name for path in report.parent.glob("[!.]*")} == set(FILES) - {
        "measurements.csv",
        "types.csv",
    }
    text = " ".join(Page(report).text.split())
    headline = pd.read_csv(report.with_name("headline.csv")).squeeze()
    assert headline.to_dict() == pytest.approx(evaluation.headline, abs=1e-4)
    assert "{count_ratio:.2f} detections per mark".format(**evaluation.headline) in text
    assert "F1 {f1:.2f} ({f1_low:.2f} to {f1_high:.2f})".format(**evaluation.headline) in text
    assert f"should arrive near {evaluation.threshold}" in text
    assert all(words in text for words in ("more marks help", "shuffled labels", "features.kind = disk"))
    assert {case.facts["outcome"] for case in evaluation.gallery} == {"hit", "miss", "false"}


def test_marks_are_drawn_where_they_lie(report):
    drawn = [
        (float(at["cy"]), float(at["cx"]))
        for tag, at in Page(report).tags
        if tag == "circle" and "fill" in at
    ]
    assert min(drawn) == pytest.approx((3.5 * PIXEL_SIZE_NM,) * 2, abs=1)


def test_names_stay_text(report):
    page = Page(report)
    assert NAME in page.text and not {"script", "i"} & {tag for tag, _ in page.tags}
    assert set(pd.read_csv(report.with_name("outcomes.csv"))["image"]) == {f"'{NAME}"}


class Unwritable:
    def to_dict(self, orient):
        return []


def test_an_earlier_run_is_kept_or_wholly_replaced(evaluation, tmp_path):
    (tmp_path / "learning-curve.csv").write_text("earlier")
    (tmp_path / "notes.txt").write_text("the user's")
    plain = replace(evaluation, tables={n: t for n, t in evaluation.tables.items() if n != "learning-curve"})
    with pytest.raises(InputError, match="--overwrite"):
        write_report(plain, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    write_report(plain, tmp_path, overwrite=True)
    assert not (tmp_path / "learning-curve.csv").exists() and (tmp_path / "notes.txt").exists()
    assert (tmp_path / "kept-1/learning-curve.csv").read_text() == "earlier"

    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(AttributeError):
        write_report(replace(plain, tables=plain.tables | {"last": Unwritable()}), tmp_path, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels, marks = synthetic_tissue(seed=0)
    tifffile.imwrite("tissue.tif", pixels[0])
    pd.DataFrame(marks, columns=["z", "y", "x"]).to_csv("folds.csv", index=False)
    (tmp_path / "disks.toml").write_text(DISKS)
    return "evaluate", "tissue.tif", "--marks", "folds.csv", "--config", "disks.toml", "--pixel-size-nm", 9


def test_the_command_writes_a_report_even_if_nothing_is_detected(command, run_cli, tmp_path):
    (tmp_path / "disks.toml").write_text(f"threshold = 1.0\n{DISKS}")
    code, out, _ = run_cli(*command, "-o", "out", "--k", "5,1", "--folds", 3)
    at_most = binomtest(0, len(pd.read_csv("folds.csv"))).proportion_ci().high
    assert code == 0 and f"Recall 0.00 (0.00 to {at_most:.2f})" in " ".join(out.split())
    assert "report.html" in out
    sweep = pd.read_csv("out/sweep.csv")
    assert list(sweep)[:5] == ["k", "precision", "recall", "f1", "ap"] and sweep["k"].tolist() == [1, 5]
    assert "nan" not in Page(tmp_path / "out/report.html").text.split()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("-o", "out", "--k", "1;3"), "--k"),
        (("-o", "out", "--k", "900"), "k is 900"),
        (("-o", "tissue.tif/out"), "not a folder"),
        (("-o", ".", "--overwrite"), "is an input"),
    ],
)
def test_the_command_refuses_in_one_line_and_writes_nothing(command, run_cli, tmp_path, options, cause):
    code, _, err = run_cli(*command, *options)
    assert code == 1 and cause in err and err.count("\n") == 1
    assert len(list(tmp_path.iterdir())) == 3


def test_the_page_tells_the_marked_area_and_shows_a_narrowed_one(report, evaluation, tmp_path):
    def has_picture(page):
        return any(facts.get("alt") == "The marked area" for _, facts in page.tags)

    assert "assumed to be all" in Page(report).text and not has_picture(Page(report))
    marks = replace(evaluation.marks, regions=evaluation.marks.regions.assign(x1=200))
    page = Page(write_report(replace(evaluation, marks=marks), tmp_path))
    assert "around the marks" in page.text and has_picture(page)


def test_under_a_box_captions_give_places_in_the_whole_image(evaluation, tmp_path, monkeypatch):
    options = ImageOptions(PIXEL_SIZE_NM, box="2:3,30:798,50:818")
    images = open_images({"s": np.pad(synthetic_tissue(seed=0)[0], [(2, 0), (30, 0), (50, 0)])}, options)
    page = Page(write_report(replace(evaluation, images=images), tmp_path / "report"))
    assert "from y 30, x 50" in page.text

    captions, marks = [], evaluation.marks
    monkeypatch.setattr(pictures, "_caption", lambda _, text: captions.append(text))
    pictures.area_picture(images, marks)
    pictures.write_contact_sheet(tmp_path / "sheet.png", images, marks)
    assert captions[0] == "z2 from y30 x50 of s"
    assert captions[1::2] == [
        f"z2 y{y + 30:.0f} x{x + 50:.0f}" for y, x in marks.points[["y", "x"]].to_numpy()
    ]
