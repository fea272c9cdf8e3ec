"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time
from typing import TYPE_CHECKING, Self

from reshard.text import duration_text, printable, size_text

if TYPE_CHECKING:
    import rich.progress

LINE_EVERY = 5.0  # seconds


class Progress:
    def __init__(self, show: bool = False) -> None:
        self._show = show
        self._bar: rich.progress.Progress | None = None
        self._label, self._total, self._done = "", 0, 0
        self._started = self._printed = 0.0
        self.stages: list[dict[str, object]] = []  # those that have ended, for the report

    def start(self, label: str, total: int) -> None:
        """Begin a stage that will handle this many bytes."""
        self.end()
        self._label, self._total, self._done = label, total, 0
        self._started = self._printed = time.monotonic()
        if self._show and sys.stderr.isatty():
            self._bar = _bar()
            self._bar.add_task(label, total=total)
            self._bar.start()

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        if self._done >= self._total:
            self.end()
        elif not self._bar and time.monotonic() - self._printed >= LINE_EVERY:
            self._line()

    def note(self, text: str) -> None:
        if self._show:
            print(printable(text), file=sys.stderr, flush=True)

    def end(self) -> None:
        if not self._label:
            return
        if self._bar:
            self._bar.stop()
            self._bar = None
        else:
            self._line()
        seconds = round(time.monotonic() - self._started, 3)
        self.stages.append({"stage": self._label, "bytes": self._done, "seconds": seconds})
        self._label = ""

    def _line(self) -> None:
        self._printed = time.monotonic()
        rate = self._done / max(self._printed - self._started, 1e-6)
        left = duration_text(max(self._total - self._done, 0) / rate) if rate else "unknown time"
        share = f"{size_text(self._done)} of {size_text(self._total)} ({self._done / max(self._total, 1):.0%})"
        self.note(f"{self._label}: {share}, {size_text(rate)}/s, {left} left")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.end()


def _bar() -> "rich.progress.Progress":
    from rich import console, progress

    columns = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    label = progress.TextColumn("{task.description:<18}")
    return progress.Progress(label, progress.BarColumn(), *columns, console=console.Console(stderr=True))
