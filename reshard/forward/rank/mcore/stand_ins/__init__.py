"""What a kind of block needs in the place of GPU kernels. A row of forward/modules/kinds.py names its file.

`install()` puts kernels in place. `adapt(spec, config, te, first)` changes the block spec of a GPTModel's stage that
starts at layer `first`.
"""
