"""Megatron: torch_dist folders, and one torch.save file for each rank."""
