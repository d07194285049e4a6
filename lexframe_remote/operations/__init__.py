"""Each operation checks its arguments into a plan, and assembles the reply into a result."""
