"""The saves of verl's FSDP backend: files of the model, the optimizer and the scheduler for each rank."""
