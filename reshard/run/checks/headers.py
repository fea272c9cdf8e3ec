"""Hold a finished file's headers against the bytes from which its index was made."""

from typing import NamedTuple

import numpy as np

from reshard.checkpoint.target import Directory
from reshard.checkpoint.tensors import Part
from reshard.containers.blob import Blob
from reshard.dtypes import Values
from reshard.ops.base import Copy, Ref
from reshard.pieces import Box, Piece
from reshard.planner import reads

_CRC_BYTES = np.arange(4)


class PlannedHeader(NamedTuple):
    """Bytes of a file that are not an array's, such as a pickle or a zip's directory, as the plan has them."""

    offset: int
    planned: bytes | Directory

    def moves(self, source: str, path: str, limit: int) -> list[reads.Move]:
        """Its reads, as those of a column of bytes, so that they join the reads of the arrays beside it."""
        size = len(self.planned)
        box = Box.whole(size, 1)
        part = Part(Blob(path, self.offset, size, "uint8", (size,)), Piece(path, box, 0, 1, 1))
        op = Copy(Ref(source, path), "uint8")
        return reads.copies(reads.Want(op, box, self), op, (part,), limit)

    def matches(self, box: Box, found: Values) -> bool:
        """Whether these of its bytes are as planned. An array's CRC may be anything: no index depends on one."""
        planned = self.planned
        data = planned.data if isinstance(planned, Directory) else planned
        expected = np.frombuffer(data, np.uint8)[box.top : box.bottom]
        differs = found[:, 0] != expected
        if isinstance(planned, Directory):
            crc_bytes = np.add.outer(np.array(planned.crc_at, np.int64), _CRC_BYTES) - box.top
            differs[crc_bytes[(crc_bytes >= 0) & (crc_bytes < len(differs))]] = False
        return not differs.any()
