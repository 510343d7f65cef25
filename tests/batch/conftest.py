from dataclasses import replace

import numpy as np
import pytest
import tifffile

from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue


@pytest.fixture(scope="session")
def write_tiff():
    def write(path, pixels, section_thickness_nm=None, **options):
        metadata = {"unit": "nm", "axes": "ZYX"}
        if section_thickness_nm:
            metadata["spacing"] = section_thickness_nm
        path.parent.mkdir(parents=True, exist_ok=True)
        resolution = (1 / PIXEL_SIZE_NM,) * 2
        tifffile.imwrite(path, pixels, imagej=True, resolution=resolution, metadata=metadata, **options)
        return path

    return write


@pytest.fixture(scope="session")
def tissue():
    """Four layers, and their marks."""
    pixels, marks = synthetic_tissue(seed=1, height=600, width=640, layers=4)
    pixels.flags.writeable = False
    return pixels, marks


@pytest.fixture(scope="session")
def images(tmp_path_factory, write_tiff, tissue):
    """A stack, a single layer whose name looks like a formula, and a blank image."""
    folder = tmp_path_factory.mktemp("images")
    write_tiff(folder / "stack.tif", tissue[0], 50)
    write_tiff(folder / "=flat.tif", synthetic_tissue(seed=2, height=400, width=500)[0])
    write_tiff(folder / "blank.tif", np.full((1, 300, 300), 128, np.uint8))
    return folder


@pytest.fixture(scope="session")
def small_blocks(detector):
    """With blocks of about 320 px, so that small images have several."""
    settings = detector.settings.changed({"blocks": {"side_nm": 2000}})
    return replace(detector, model=replace(detector.model, settings=settings))


@pytest.fixture(scope="session")
def contents():
    """The visible files of a folder."""
    return lambda folder: {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and not path.name.startswith((".lock", ".scores"))
    }


@pytest.fixture(scope="session")
def unbroken(small_blocks, images, tmp_path_factory, contents):
    """The files of a plain run."""
    from synapse_detect import detect_to_folder

    folder = tmp_path_factory.mktemp("unbroken")
    detect_to_folder(small_blocks, images, folder)
    return contents(folder)
