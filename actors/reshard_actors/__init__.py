"""Everything that uses Ray: the movers and the verifier group."""
