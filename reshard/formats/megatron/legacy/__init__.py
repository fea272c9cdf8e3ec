"""Megatron's legacy checkpoints: one torch.save file for each rank."""
