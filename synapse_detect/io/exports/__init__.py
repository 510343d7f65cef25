"""Detections as files that other programs open on top of the image."""

from synapse_detect.io.exports.formats import EXPORTS, OUTLINES, export_detections

__all__ = ["EXPORTS", "OUTLINES", "export_detections"]
