"""How a worker's memory is shared out."""

from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint.target import PartLimits
from reshard.errors import InputError

MIB = 1 << 20
LANES = 2  # tasks in flight in one worker, so that one can compute while the other waits for the store
LEAST = 16 * MIB
LEAST_REMOTE = 128 * MIB
MIN_PART = 5 * MIB  # S3's, for every part of a file but the last
MAX_PARTS = 10_000
MOST_WRITERS = 6  # with their readers, they carry what one CPU can
CONNECTIONS = 4  # that one task may have open


class Lanes(NamedTuple):
    """What one worker has in flight."""

    tasks: int
    readers: int  # those that may hold a batch of reads
    writers: int  # those that may hold a unit's outputs

    @classmethod
    def even(cls, count: int) -> "Lanes":
        """Every task has all that it needs to itself."""
        return cls(count, count, count)

    @classmethod
    def shared(cls, writers: int) -> "Lanes":
        """An upload takes longer than its reads, and needs no room for them. So fewer tasks read than write."""
        readers = (2 * writers + 1) // 3
        return cls(writers + readers, readers, writers)


USUAL_LANES = Lanes.even(LANES)


@dataclass(frozen=True)
class Budget:
    memory: int
    equal_parts: bool = False
    copies_parts: bool = False
    lanes: int = LANES  # one, for a plan whose units need the room of both

    def __post_init__(self) -> None:
        if self.memory < LEAST:
            raise InputError(f"--memory-per-worker is {self.memory} bytes. Give 16MiB or more; 512MiB is the default.")

    @property
    def runtime(self) -> int:
        """Set aside for Python, numpy, the store's client and Ray."""
        return min(self.memory * 3 // 8, 192 * MIB)

    @property
    def lane(self) -> int:
        return (self.memory - self.runtime) // self.lanes

    @property
    def outputs(self) -> int:
        """The usual size of what one unit writes. As much again is left for the client's copy of it."""
        return min((self.memory - self.runtime) // LANES * 2 // 5, 64 * MIB)

    @property
    def reads(self) -> int:
        """The source bytes held at once."""
        return self.outputs // 2

    @property
    def band(self) -> int:
        """The elements worked on at once: few enough to stay in the cache."""
        return min(self.outputs // 64, 1 << 18)

    @property
    def min_part(self) -> int:
        """Object stores are refused below LEAST_REMOTE, so only then can parts be smaller than S3 allows."""
        return MIN_PART if self.memory >= LEAST_REMOTE else self.outputs // 8

    @property
    def part_limits(self) -> PartLimits:
        """For a writer that cuts its own files. Its parts are unequal, and a file of one needs no joining."""
        count = 1 if self.equal_parts or self.copies_parts else MAX_PARTS
        return PartLimits(self.outputs, self.min_part, count)

    def unit_room(self, largest_part: int) -> int:
        """The most that a unit may write, beside its reads and the client's copy of a part."""
        return max(self.lane - self.reads * 5 // 4 - max(largest_part, self.reads), self.outputs)
