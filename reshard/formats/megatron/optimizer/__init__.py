"""Megatron's optimizer state, in each of the forms that it is saved in."""
