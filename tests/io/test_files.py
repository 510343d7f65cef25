import io

import pandas as pd
import pytest

from synapse_detect import InputError
from synapse_detect.io.files import atomic_path, check_output, reading, write_table


def test_failed_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    with atomic_path(path) as temporary:
        temporary.write_text("new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "new")


def test_inputs_are_never_overwritten(tmp_path, refusal):
    path = tmp_path / "a.tif"
    check_output(path, [], False)
    path.touch()
    (tmp_path / "link.tif").hardlink_to(path)
    check_output(path, [tmp_path / "absent"], True)
    assert "--overwrite" in refusal(check_output, path, [], False)
    assert "is an input" in refusal(check_output, path, [tmp_path / "link.tif"], True)


@pytest.mark.parametrize("dtype", [str, object, "category"])
def test_formulas_stay_text_and_numbers_stay_numbers(dtype):
    frame = pd.DataFrame({"image": pd.Series(["=A1", "@b", "a-b.tif", "'c"], dtype=dtype), "y": -0.5})
    file = io.StringIO()
    write_table(frame, file, header=False)
    assert file.getvalue().split() == ["'=A1,-0.5", "'@b,-0.5", "a-b.tif,-0.5", "'c,-0.5"]
    assert frame["image"][0] == "=A1"


def test_a_missing_module_is_not_blamed_on_the_file():
    with (
        pytest.raises(InputError, match=r"needs the Python module no_codec; install it$"),
        reading("a", "PNG"),
    ):
        __import__("no_codec")
