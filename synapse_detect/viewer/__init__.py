"""The napari plugin. It needs the `napari` extra."""

import importlib.util
import os
import sys

# Mesa's OpenGL driver and Triton, which torch imports in training, each bring their own LLVM. Triton crashes
# the process if it binds to Mesa's, and from napari's menu Mesa's is loaded first.
if sys.platform == "linux" and importlib.util.find_spec("triton") is not None:
    _flags = sys.getdlopenflags()
    sys.setdlopenflags(_flags | os.RTLD_DEEPBIND)
    try:
        importlib.import_module("triton")
    finally:
        sys.setdlopenflags(_flags)
