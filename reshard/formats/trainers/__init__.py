"""What other trainers save. These formats are read, and never written."""
