import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_each_kernel_compiles_for_an_h100_and_not_again_for_another_shape():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_h100.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, script], env=environment)
    # One binary for each stored type, direction or conductance.
    assert json.loads(printed) == {
        "_shrink": 6,
        "_constant_runs": 1,
        "_standardise": 1,
        "_relight": 1,
        "_cell_moments": 1,
        "_cell_greys": 1,
        "_blur": 2,
        "_diffuse": 2,
        "_flag_extrema": 1,
        "_refine": 1,
        "_climb": 1,
        "_sample_patches": 2,
        "_sample_cubes": 1,
    }
