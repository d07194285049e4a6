"""What is fitted to a model: its calibration, and the rival lenses."""
