"""The kinds of block that a layer is made of, one a folder."""
