"""From what a caller gives to token ids, positions and edit steps, checked against one model."""
