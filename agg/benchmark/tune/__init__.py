"""The tuner: a search of the kernel's options, beside the default as its base."""
