import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(importlib.util.find_spec("napari") is None, reason="needs the napari extra")
@pytest.mark.skipif(sys.platform == "linux" and not os.environ.get("DISPLAY"), reason="needs a display")
def test_mark_train_detect_reject_save_and_reopen(quick_settings, tmp_path):
    """In a process of its own, so that Qt and OpenGL cannot upset the other tests."""
    changes = quick_settings.changed({"threshold": 0.5}).model_dump()
    (tmp_path / "settings.toml").write_text("\n".join(toml_lines(changes)))
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", Path(__file__).with_name("walk_through.py")],
        cwd=tmp_path,
        env=os.environ | {"NAPARI_CONFIG": str(tmp_path / "napari.yaml")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stdout.endswith("Walked through.\n")


def toml_lines(values, prefix=""):
    for name, value in values.items():
        if isinstance(value, dict):
            yield from toml_lines(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name} = {json.dumps(value)}"
