"""Each result as tables, for a terminal and a notebook alike."""
