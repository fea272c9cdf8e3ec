"""A Megatron checkpoint, run by megatron-core."""
