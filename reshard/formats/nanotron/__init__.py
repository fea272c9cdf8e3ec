"""nanotron: one safetensors file for each share of each parameter."""
