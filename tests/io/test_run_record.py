import pytest

from synapse_detect.io.run_record import RunRecord

RUN = {"command": "detect", "version": "0", "model": {"fingerprint": ""}, "threshold": 0.5}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (None, (None, {})),
        ("abc", ("abc", {})),
        ({"files": {"s.tif": "ids.tif"}, "fingerprint": "abc"}, ("abc", {"s.tif": "ids.tif"})),
    ],
)
def test_a_segmentation_is_read_with_or_without_its_files(stored, expected):
    inputs = [{"name": "s.tif", "work": "", "segmentation": stored}]
    [image] = RunRecord(**RUN, inputs=inputs, exports=[], failures=[], files=[]).inputs
    assert (image.segmentation, image.segmentation_files) == expected
