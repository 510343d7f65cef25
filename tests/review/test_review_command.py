import sys

import pytest


def test_without_the_extra_it_says_what_to_install(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "napari", None)
    code, _, error = run_cli("review", "image.tif")
    assert code == 1 and ".[napari]" in error


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_without_a_display_it_says_what_to_do(run_cli, monkeypatch):
    pytest.importorskip("napari")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM", "XDG_SESSION_TYPE"):
        monkeypatch.delenv(name, raising=False)
    code, _, error = run_cli("review", "image.tif")
    assert code == 1 and "ssh -X" in error and error.count("\n") == 1
