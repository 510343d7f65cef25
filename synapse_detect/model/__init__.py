"""The learned core. The rest of the package knows only these names, and `make lint` checks that."""

from synapse_detect.model.calibration import Calibration
from synapse_detect.model.core import Model
from synapse_detect.model.embedder import Embedded
from synapse_detect.model.examples import PICTURE_NM_PER_PX, PICTURE_PX, Neighbour, Origin, pictures
from synapse_detect.model.measurer import Measured
from synapse_detect.model.measurer_fitting import Details
from synapse_detect.model.network_training import LabelledPoints
from synapse_detect.model.pretrained import Backbone, load_backbone

__all__ = [
    "PICTURE_NM_PER_PX",
    "PICTURE_PX",
    "Backbone",
    "Calibration",
    "Details",
    "Embedded",
    "LabelledPoints",
    "Measured",
    "Model",
    "Neighbour",
    "Origin",
    "load_backbone",
    "pictures",
]
