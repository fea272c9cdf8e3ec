"""The forward check's driver: it sizes a group of ranks, runs the passes and gives the verdict. It needs no torch."""
