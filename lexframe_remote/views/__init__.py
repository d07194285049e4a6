"""Results as tables, plots and pages. A token or a prompt is always shown as plain text."""
