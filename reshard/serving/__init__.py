"""The plug-in through which vLLM serves a training checkpoint. Only vLLM imports it."""

NAME = "reshard"  # of its load format, and of its weight-transfer backend
