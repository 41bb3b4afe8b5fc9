"""What the operators of a mixture of experts share."""
