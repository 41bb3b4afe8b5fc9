"""What overlap buys a model, and which kernel to use: the content of agg report."""
