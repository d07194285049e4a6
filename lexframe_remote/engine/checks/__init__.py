"""What is tested on real activations before a model's first result, and after it changes."""
