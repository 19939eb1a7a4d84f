"""Statistics that decide, between trials, whether to run another and which."""
