"""One vector per candidate, from the patch around it."""
