"""A Hugging Face checkpoint, run by transformers."""
