"""The all-gather alone."""
