"""A checkout keeps reshard_actors in actors/, where Python does not look. Importing this puts that folder first."""

import os
import sys

_ACTORS = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "actors")
if os.path.isdir(os.path.join(_ACTORS, "reshard_actors")):
    sys.path.insert(0, _ACTORS)


class _ImportedFirst:
    pass


def importable(actor: type) -> type:
    """The class to give to Ray. A worker unpickles its bases in order, so it imports this module before the actor's."""
    return type(actor.__name__, (_ImportedFirst, actor), {"__module__": actor.__module__})
