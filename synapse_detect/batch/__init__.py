"""Runs over many or huge images into a folder: resumable, and spread over workers."""
