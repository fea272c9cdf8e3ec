"""The commit protocol: who may write to a target, what has been written, and when loaders may see it."""
