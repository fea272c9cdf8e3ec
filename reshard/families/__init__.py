"""Model families, one a file. Another package can add one with the names exported here."""

from reshard.families import fields, names
from reshard.families.family import Family

__all__ = ["Family", "fields", "names"]
