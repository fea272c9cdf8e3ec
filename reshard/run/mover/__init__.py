"""What runs on a worker: ranged reads, operations and writes, in reused buffers."""
