"""From pixels to a model's input and back: one definition, for arrays and for GL."""
