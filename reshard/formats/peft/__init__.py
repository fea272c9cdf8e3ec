"""PEFT's LoRA adapters: reading them, and writing one for a Hugging Face base."""
