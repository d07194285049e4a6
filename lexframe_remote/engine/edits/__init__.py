"""What each kind of edit does, and the one edited layer that applies them."""
