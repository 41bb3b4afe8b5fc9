"""The results format. Never imports torch."""
