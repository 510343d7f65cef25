"""Find synapses in electron-microscope images from a few dozen clicks."""
