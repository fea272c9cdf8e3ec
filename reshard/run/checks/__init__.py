"""The checks on bytes: digests and distances, taken by the workers. reshard.forward has the check on meaning."""
