"""The closed set of operations that change values. Each computes in fp32 and rounds once."""
