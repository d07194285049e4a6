"""The `lexframe` command. Heavy imports wait until the arguments have been checked."""
