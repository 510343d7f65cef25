"""From marks to a model and its threshold."""
