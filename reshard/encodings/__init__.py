"""The ways in which a tensor is stored other than as its plain values. Each is one file, listed in registry.py."""
