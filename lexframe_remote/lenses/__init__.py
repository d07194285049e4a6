"""The rival lenses: an affine map for each layer, read through the model's own head."""
