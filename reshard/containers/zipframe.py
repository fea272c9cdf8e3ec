"""The old home of these, until their callers have moved."""

from reshard.containers.torchzip import frame, small_archive

__all__ = ["frame", "small_archive"]
