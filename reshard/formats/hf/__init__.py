"""Hugging Face: config.json, and safetensors under a family's names."""
