"""Every option of every command. Nothing here imports anything slow, since `reshard --help` reads it."""
