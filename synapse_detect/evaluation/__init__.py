"""How well a detector does: cross-validation, and scoring against marks."""
