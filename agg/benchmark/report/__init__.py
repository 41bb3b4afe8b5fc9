"""Tables and plots of results. Never imports torch."""
