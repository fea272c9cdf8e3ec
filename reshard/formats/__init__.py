"""Checkpoint formats. Each describes a checkpoint as pieces of logical tensors, for reading and for writing."""
