import numpy as np
import pandas as pd
import pytest
import tifffile

from synapse_detect import ImageOptions, InputError, detect_to_folder, open_images
from synapse_detect.study.results import Results


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("t/wt/m1/1.tif", "t/wt/m1/2.tif", "t/ko/m1/day 1/1.tif", "t/results/overlay/1.tif"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(name, np.eye(40, dtype=np.uint8))
    (tmp_path / "t/results/run.json").touch()


def facts(source, **options):
    images = open_images(source, ImageOptions(**{"pixel_size_nm": 9} | options))
    return [(image.group, image.animal, image.pixel_size_nm, image.shape[0]) for image in images]


def test_a_tree_gives_groups_and_animals_and_passes_over_results():
    assert facts("t") == [("ko", "m1", 9, 1), ("wt", "m1", 9, 1), ("wt", "m1", 9, 1)]
    assert facts("t", stack=True) == [("ko", "m1", 9, 1), ("wt", "m1", 9, 2)]
    with pytest.raises(InputError, match="may be a group or an animal"):
        facts("t/wt")


@pytest.mark.parametrize(
    "text",
    [
        "image,animal,group,pixel_size_nm\nwt/m1/1.tif,01,NA,4.6\nwt/m1/2.tif,2,NA,\n",
        "My study\n\nGroup;Animal;File;Pixel size nm\nNA; 01;wt\\m1\\1.tif;4,6\n;;;\nna;2;wt/m1/2.tif;\n",
    ],
)
def test_a_table_gives_them_and_each_pixel_size_as_people_save_it(text, tmp_path):
    (tmp_path / "t/study.csv").write_text(text)
    assert facts("t/study.csv") == [("NA", "01", 4.6, 1), ("NA", "2", 9, 1)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("wt/m1/1.tif,a,g,\nwt/m1/2.tif,,g,", "line 3: has no animal"),
        ("wt/m1/1.tif,a,g,\nwt/m1/1.tif,b,g,", "line 3: lists wt/m1/1.tif again"),
        ("wt/m1,a,g,\nwt/m1/1.tif,b,g,", "1.tif again with other facts"),
        ("wt/m1/1.tif,a,All,", "named 'all'"),
        ("wt/m1/1.tif,a,g,0.0046", "line 2: .* implausible"),
    ],
)
def test_a_table_that_is_unclear_is_refused(rows, cause, tmp_path):
    (tmp_path / "t/study.csv").write_text(f"image,animal,group,pixel_size_nm\n{rows}\n")
    with pytest.raises(InputError, match=cause):
        facts("t/study.csv")


@pytest.mark.parametrize(
    "header", ["File name,Animal ID,Group", "Image,Animal,Genotype", "image,Mouse,group"]
)
def test_a_column_that_holds_the_animal_or_the_group_is_never_passed_over(header, tmp_path):
    (tmp_path / "t/study.csv").write_text(f"{header}\nwt/m1/1.tif,1,wt\n")
    with pytest.raises(InputError, match="but none named"):
        facts("t/study.csv")


def test_only_the_summary_of_a_study_has_groups_and_others_can_be_given_them(detector, tmp_path):
    (tmp_path / "t/ko").rename("t/NA")  # a name, not a missing value
    options = ImageOptions(pixel_size_nm=9)
    study = detect_to_folder(detector, "t", "study", image_options=options).summary
    assert study[["group", "animal"]].to_numpy().tolist() == [["NA", "m1"], ["wt", "m1"], ["wt", "m1"]]
    assert Results(tmp_path / "study").summary["group"].tolist() == ["NA", "wt", "wt"]
    plain = detect_to_folder(detector, "t/wt/m1", "plain", image_options=options).summary
    joined = pd.concat({"control": plain, "treated": plain}, names=["group"])
    assert joined.groupby("group").size().to_dict() == {"control": 2, "treated": 2}


def test_moved_images_keep_the_scales_that_a_table_gave_them(detector, tmp_path):
    (tmp_path / "t/study.csv").write_text(
        "image,animal,group,pixel_size_nm\nwt/m1/1.tif,a,g,9\nwt/m1/2.tif,b,g,5\n"
    )
    detect_to_folder(detector, "t/study.csv", "study")
    results = Results("study")
    results.use_images((tmp_path / "t/wt/m1").rename("moved"))
    assert [results.image(number).pixel_size_nm for number in range(2)] == [9, 5]
