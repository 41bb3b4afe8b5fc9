"""What every back end shares: signals, deadlines, tile order, trace events and the emulated link."""
