"""LoRA adapters, as more stored tensors of the checkpoint that they adapt."""
