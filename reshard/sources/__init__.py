"""From a location that the user named to an opened checkpoint."""
