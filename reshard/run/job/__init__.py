"""A conversion from start to finish: check, claim, move, read back, forward-check, publish. See start.py first."""
