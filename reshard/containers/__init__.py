"""File formats that hold arrays: safetensors, torch zips and DCP. They know nothing of models."""
