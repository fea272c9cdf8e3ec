"""The records that every stage shares: a checkpoint as it was opened, and one to be written."""
