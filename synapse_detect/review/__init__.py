"""Marking, proofreading and retraining. The napari window only shows what is here."""

from synapse_detect.review.places import Place
from synapse_detect.review.session import Review, default_review_path

__all__ = ["Place", "Review", "default_review_path"]
