"""Megatron-LM's arguments: written from an architecture, read back from a save, and given as flags."""
