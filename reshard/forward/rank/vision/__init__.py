"""Vision towers and their projectors, alone or in front of a language model."""
