"""One module per stage: tensors in, tensors out, on the device of the input."""
