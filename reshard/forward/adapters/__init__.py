"""A LoRA adapter, applied to the reference by code that shares nothing with the merge under test."""
