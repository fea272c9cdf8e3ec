"""The towers that Megatron builds from its own layers, and cuts by TP: one a file."""
