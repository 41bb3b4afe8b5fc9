"""What to run: shapes, links, options and their per-shape resolution. Never imports torch."""
