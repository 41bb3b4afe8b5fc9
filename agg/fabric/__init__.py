"""Where ranks and buffers live: placements, symmetric memory, launch and teardown."""
