"""The two ways through a layer: opened into its projections, or run by the model itself."""
