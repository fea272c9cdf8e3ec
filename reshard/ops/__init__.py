"""Operations that change values, beside those of reshard/encodings. Each computes in fp32 and rounds once."""
