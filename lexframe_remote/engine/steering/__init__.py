"""The search for a move of one state that meets a goal when the real model runs."""
