"""The forward check and eval, which run checkpoints in their real frameworks.

`driver/` runs in the caller's process and needs no torch. `rank/` runs in processes of its own, and is the only home of
torch, transformers and Megatron. Neither imports the other: what both need is here, beside them.
"""
