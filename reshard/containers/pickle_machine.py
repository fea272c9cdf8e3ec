"""The old name of unpickle.interpret, until its callers have moved."""

from reshard.containers.unpickle import interpret as run

__all__ = ["run"]
