"""One generator per operation: it yields the forward passes it needs and returns tensors."""
