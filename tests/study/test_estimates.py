import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import stats
from scipy.ndimage import gaussian_filter

from synapse_detect import (
    Audit,
    ImageOptions,
    InputError,
    Place,
    Review,
    detect_to_folder,
    estimate,
    open_images,
    write_study_report,
)
from synapse_detect.study import report
from synapse_detect.study.estimates import Study
from synapse_detect.study.measures import Measure
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume

SCALE = ImageOptions(PIXEL_SIZE_NM)


def study_of(rows):
    table = pd.DataFrame(rows, columns=["group", "animal", "count", "area"])
    return Study(table, [Measure("m", table["count"].to_numpy(), table["area"].to_numpy())], {}).estimates()


def test_the_animal_is_the_unit_however_many_images_it_has():
    wt, ko = np.array([100, 104, 95, 101]), np.array([98, 92, 97])
    rows = [(group, n, count, 100) for group, own in (("ko", ko), ("wt", wt)) for n, count in enumerate(own)]
    found = study_of(rows + [rows[0]] * 50)
    row = found.table.set_index("group").loc["wt"]
    assert (row["low"], row["high"]) == pytest.approx(
        tuple(stats.ttest_1samp(wt / 100, 0).confidence_interval())
    )
    [ratio] = found.comparisons.itertuples()
    assert (ratio.group, ratio.reference, ratio.ratio) == ("ko", "wt", pytest.approx(ko.mean() / wt.mean()))
    welch = stats.ttest_ind(np.log(ko), np.log(wt), equal_var=False).confidence_interval()
    assert (ratio.low, ratio.high) == pytest.approx(np.exp(welch), abs=0.003)


def test_one_animal_to_a_group_gives_no_comparison_and_the_tabulated_poisson_interval():
    found = study_of([("a", "1", 10, 1), *[("b", "1", 500, 1)] * 9])
    assert found.comparisons.empty
    assert found.table.loc[1, ["low", "high"]].tolist() == pytest.approx([4.795, 18.39], abs=0.001)


def test_from_the_command_line_to_the_page(results, finished_study, marks, run_cli):
    assert "bias is not in these intervals" in run_cli("report", results)[1]
    assert "bias is not in these intervals" in (results / "report.html").read_text()
    assert run_cli("audit", results, "--answers-from", finished_study / "marks.csv")[0] == 0
    assert run_cli("report", results)[0] == 0
    page, table = (results / "report.html").read_text(), pd.read_csv(results / "estimates.csv")
    assert "bias is not" not in page and "&lt;b&gt;treated / control" in page and "<b>treated" not in page
    assert list(table)[:5] == ["group", "measure", "estimate", "low", "high"]
    density = table.set_index(["group", "measure"]).loc["all", "profiles_per_um2"]
    assert density["low"] < len(marks) / (4 * (768 * 9e-3) ** 2) < density["high"] < 1.3 * density["low"]
    assert ">control<" in (results / "densities.svg").read_text()


def test_a_page_that_is_not_ours_is_kept(results):
    (results / "report.html").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_study_report(results)
    assert (results / "report.html").read_text() == "mine"


def test_the_counting_frame_and_the_size_frequency_method(results):
    summary, found = (pd.read_csv(results / name) for name in ("summary.csv", "detections.csv"))
    side_nm, row = 768 * 9, summary.iloc[0]
    own = found[
        (found["image"] == row["image"])
        & ((found[["y", "x"]] + 0.5) * 9 - side_nm / 2).abs().lt(side_nm / 2 - 250).all(axis=1)
    ]
    assert (row["framed_profiles"], row["frame_um2"]) == (len(own), round((side_nm - 500) ** 2 / 1e6, 4))
    mean_um = own["length_nm"].mean() / 1e3
    assert row["size_frequency_per_um3"] == pytest.approx(len(own) / row["frame_um2"] / mean_um, rel=1e-3)


def test_the_frame_leads_the_report_and_its_size_classes_add_up_to_it(results, run_cli):
    summary, table = pd.read_csv(results / "summary.csv"), estimate(results).table.query("group == 'all'")
    density = summary["framed_profiles"].sum() / summary["frame_um2"].sum()
    assert table.iloc[0][["measure", "estimate"]].tolist() == ["framed_profiles_per_um2", density]
    classes = table[table["measure"].str.startswith("framed_profiles_per_um2: length_nm")]
    assert len(classes) == 3 and classes["estimate"].sum() == pytest.approx(density)
    assert f"{density:.3f} (" in run_cli("report", results)[1]


def test_a_run_without_tissue_has_an_empty_report(detector, tmp_path):
    detect_to_folder(detector, np.zeros((200, 200), np.uint8), tmp_path, image_options=SCALE)
    assert write_study_report(tmp_path).table.empty


def test_under_a_box_the_report_shows_the_detections_under_their_images_names(
    detector, tmp_path, monkeypatch
):
    pixels, marks = synthetic_tissue(seed=1, layers=3)
    tifffile.imwrite(tmp_path / "s.tif", pixels, photometric="minisblack")
    options = ImageOptions(PIXEL_SIZE_NM, axes="zyx", box="1:3,300:768,200:768")
    [profiles] = detect_to_folder(
        detector, tmp_path / "s.tif", tmp_path / "r", image_options=options
    ).summary["profiles"]
    shown, crop = [], report.crop
    monkeypatch.setattr(report, "crop", lambda *place: shown.append(place[1:4]) or crop(*place))
    write_study_report(tmp_path / "r")
    gaps_px = np.abs(np.add(shown, (1, 300, 200))[:, None] - marks).max(2).min(1)
    assert len(shown) == min(profiles, report.GALLERY) > 5 and np.median(gaps_px) < 8
    assert (tmp_path / "r/report.html").read_text().count("<figcaption>s.tif</figcaption>") == len(shown)


def test_blurred_and_mostly_empty_images_are_named(detector, tmp_path):
    images = {f"s{seed}": synthetic_tissue(seed=seed)[0][0] for seed in range(1, 5)}
    images["s1"], images["s2"][250:] = gaussian_filter(images["s1"], 2), 0
    opened = open_images(images, SCALE)
    detect_to_folder(detector, opened, tmp_path)
    write_study_report(tmp_path, images=opened)
    named = (tmp_path / "report.html").read_text().split("Images to look at")[1].split("</table>")[0]
    assert (
        "less sharp" in named.split("s1<")[1].split("</tr>")[0]
        and "mostly not tissue" in named.split("s2<")[1]
    )
    assert "s3<" not in named and "s4<" not in named


def test_a_reviews_decisions_reach_the_tables_and_the_report(results, finished_study, tmp_path):
    before = pd.read_csv(results / "summary.csv")
    images = open_images(finished_study / "images", SCALE)
    review = Review(images, tmp_path / "r.csv", detections=results, device="cpu")
    review.export(tmp_path / "untouched")
    assert pd.read_csv(tmp_path / "untouched/proofread/summary.csv").equals(before)
    *rejected, kept = map(Place.of, review.shown().query("image == 1").head(3).itertuples())
    for place in rejected:
        review.reject(place)
    review.accept(kept)
    review.mark(Place(2, 0, 3.0, 3.0))
    review.export(tmp_path / "out")
    after, found = (
        pd.read_csv(tmp_path / "out/proofread" / name) for name in ("summary.csv", "detections.csv")
    )
    assert (after["profiles"] - before["profiles"]).tolist() == [0, -2, 1, 0] and found["id"].is_unique
    assert after["group"].equals(before["group"]) and found["resembles_image"].isna().sum() == 1
    raw = estimate(tmp_path / "out/proofread").table.set_index(["group", "measure"])["raw"]
    assert raw["all", "profiles_per_um2"] == after["profiles"].sum() / after["tissue_um2"].sum()


def test_a_decision_on_a_whole_synapse_holds_for_all_of_its_layers(whole_detector, tmp_path):
    images = open_images(synthetic_volume(1)[0], ImageOptions(24, 40))
    found = whole_detector.detect_synapses(images)
    decisions = found[["z", "y", "x"]][:2].round().assign(label=["background", "synapse"])
    decisions.loc[2] = [1, 2, 2, "synapse"]
    detect_to_folder(whole_detector, images, tmp_path, decisions=decisions, exports=["labels", "overlay"])
    after = pd.read_csv(tmp_path / "synapses.csv")
    assert len(after) == len(found) and set(found["x"]) - set(after["x"]) == {found["x"][0]}
    assert Audit(tmp_path, images=images).progress[0] == 0


def test_none_in_any_animal_still_has_an_upper_bound():
    assert study_of([("a", animal, 0, 5) for animal in "12"]).table["high"][0] == pytest.approx(0.3689, 1e-3)
