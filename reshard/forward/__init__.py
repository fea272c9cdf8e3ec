"""The forward check and eval: the only home of torch, transformers and Megatron."""
