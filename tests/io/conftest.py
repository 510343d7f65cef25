import numpy as np
import pytest
import tifffile

from synapse_detect.errors import InputError
from synapse_detect.io.images import open_images


@pytest.fixture(scope="session")
def scene():
    """Five layers whose height and width differ and are multiples of no tile size."""
    return np.random.default_rng(0).integers(0, 256, (5, 70, 90), np.uint8)


@pytest.fixture(scope="session")
def write_imagej():
    def write(path, pixels, axes=None, pixel_size=4.6, **metadata):
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {"axes": axes or "ZYX"[-pixels.ndim :], "unit": "nm", **metadata}
        tifffile.imwrite(path, pixels, imagej=True, resolution=(1 / pixel_size,) * 2, metadata=metadata)
        return path

    return write


@pytest.fixture(scope="session")
def stack(tmp_path_factory, scene, write_imagej):
    """The scene as the only image, named stack.tif."""
    return open_images(write_imagej(tmp_path_factory.mktemp("stack") / "stack.tif", scene, spacing=50))


@pytest.fixture(scope="session")
def layers_of():
    return lambda image: np.stack([image.read(z) for z in range(image.shape[0])])


@pytest.fixture(scope="session")
def refusal():
    """Calls a function that must refuse its input in one line, and returns that line."""

    def call(function, *arguments):
        with pytest.raises(InputError) as caught:
            function(*arguments)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return call
