"""What runs in the engines' own environment. It imports nothing of reshard or of pytest."""
