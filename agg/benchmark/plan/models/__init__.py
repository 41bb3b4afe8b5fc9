"""The linear layers of a transformer, from a preset or a Hugging Face config."""
