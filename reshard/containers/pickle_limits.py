"""Refuse a pickle that would make Python's unpickler allocate far more than the pickle's own size."""

import functools
import io
import pickletools
import re

_MEMO = ("PUT", "LONG_BINPUT")


def check(data: bytes) -> None:
    """Raises ValueError. A few bytes can name a memo slot or a length of many gigabytes."""
    stream, at = io.BytesIO(data), 0
    while True:
        skipped = _harmless().match(data, at)
        stream.seek(skipped.end() if skipped else at)
        opcode, argument, _ = next(pickletools.genops(stream))
        at = stream.tell()
        if opcode.name == "STOP":
            return
        if isinstance(argument, int) and opcode.name in (*_MEMO, "FRAME") and not 0 <= argument <= len(data):
            raise ValueError(f"{opcode.name} {argument}")


@functools.cache
def _harmless() -> re.Pattern[bytes]:
    """Runs of the usual opcodes. Stepping through a large index one opcode at a time would take many seconds."""
    bare = "".join(op.code for op in pickletools.opcodes if op.arg is None and op.name != "STOP").encode("latin1")

    def sized(rest_of_length: bytes) -> bytes:
        return b"|".join(re.escape(bytes([n]) + rest_of_length) + b".{%d}" % n for n in range(128))

    fixed = rb"[hqK].|M..|[jJ]....|r..[\x00-\x0f]\x00|c[^\n]*\n[^\n]*\n"
    text = rb"\x8c(?:%s)|X(?:%s)" % (sized(b""), sized(bytes(3)))
    return re.compile(b"(?:[%s]|%s|%s)*+" % (re.escape(bare), fixed, text), re.DOTALL)
