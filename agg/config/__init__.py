"""Options, devices, links and the tuning cache. Never imports torch."""
