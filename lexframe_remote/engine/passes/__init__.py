"""The model's own forward pass: what is read of it, how it is edited, and what passes share."""
