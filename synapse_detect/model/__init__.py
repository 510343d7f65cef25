"""The learned core."""
