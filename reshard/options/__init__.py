"""Every option of every command. Nothing here imports anything slow, since a shell's completion reads it."""
