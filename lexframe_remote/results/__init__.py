"""Results: immutable objects of NumPy arrays, which need neither the model nor torch."""
