"""The operators in `torch.nn` modules: layers, parallel styles, and whole models."""
