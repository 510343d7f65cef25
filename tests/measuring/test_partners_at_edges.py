import numpy as np
import pandas as pd

from synapse_detect import ImageOptions, edge_list, open_images
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.segmentation import Segmentation


def test_a_side_that_the_edge_cuts_off_makes_no_autapse():
    neurons = np.ones((5, 40, 40), np.uint8)
    neurons[..., 20:] = 2
    images = open_images(np.zeros_like(neurons), ImageOptions(10, 30))
    cut, across, autapse = (2, 0, 5, 2, 4, 5), (2, 0, 15, 2, 0, 25), (2, 10, 25, 2, 20, 25)
    table = pd.DataFrame([cut, across, autapse], columns=PARTNER_COLUMNS).assign(image="0", area_um2=1)
    edges = edge_list(Segmentation(neurons, images).with_ids(table))
    assert edges[["pre_id", "post_id", "synapses"]].to_numpy().tolist() == [[1, 2, 1], [2, 2, 1]]
