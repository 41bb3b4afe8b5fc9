"""What lies behind a workspace's handle: its buffers, the order of its calls, and their launches."""
