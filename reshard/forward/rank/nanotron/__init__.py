"""A nanotron checkpoint, run by transformers: nanotron itself needs a GPU and flash-attn."""
