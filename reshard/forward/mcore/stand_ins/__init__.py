"""What a kind of block needs in the place of GPU kernels. A row of forward/modules.py names its file.

Each has `adapt(spec, config, te, first)`, which changes the block spec of a stage that starts at layer `first`.
"""
