"""Progress on standard error: a bar on a terminal, and timestamped lines in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from reshard.text import duration_text, printable, size_text

if TYPE_CHECKING:
    import rich.progress

LINE_EVERY = 5.0  # seconds
log = logging.getLogger("reshard")
Callback = Callable[[str, int, int], object]  # given a stage, and its bytes that are done and due


class Progress:
    """Follows a job through its stages, for the user, for `on_progress` and for the report."""

    def __init__(self, show: bool = False, callback: Callback | None = None) -> None:
        self._show = show
        self._callback = callback or (lambda stage, done, due: None)
        self._bar: rich.progress.Progress | None = None
        self._label = ""
        self._total = 0
        self._done = 0
        self._started = 0.0
        self._printed = 0.0
        self._undo = contextlib.ExitStack()
        self.stages: list[dict[str, object]] = []  # those that have ended, for the report

    def start(self, label: str, total: int) -> None:
        """Begin a stage that will handle this many bytes."""
        self.end()
        self._label = label
        self._total = total
        self._done = 0
        self._started = time.monotonic()
        self._printed = self._started
        self._callback(label, 0, total)
        if self._show and sys.stderr.isatty():
            self._bar = _bar()
            self._bar.add_task(label, total=total)
            self._bar.start()
        else:
            self.record(f"{label}: {size_text(total)} to do")

    def advance(self, size: int) -> None:
        self._done += size
        if self._label:
            self._callback(self._label, min(self._done, self._total), self._total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        if self._done >= self._total:
            self.end()
        elif not self._bar and time.monotonic() - self._printed >= LINE_EVERY:
            self._line()

    def note(self, text: str) -> None:
        """Print a line, at a terminal as well as in a log."""
        if self._show:
            stamp = "" if sys.stderr.isatty() else time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime())
            print(f"{stamp}{printable(text)}\n", end="", file=sys.stderr, flush=True)  # one write, as threads log too

    def record(self, text: str) -> None:
        """A line for whoever reads the log later. At a terminal the command and its summary say as much."""
        if self._show and not sys.stderr.isatty():
            self.note(text)

    def finish(self) -> None:
        """End a stage that is complete, though its total was an estimate."""
        if self._label and self._done < self._total:
            self._callback(self._label, self._total, self._total)
        self._total = self._done
        self.end()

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
        if self._done >= self._total:
            time_text = f"took {duration_text(self._printed - self._started)}"
        elif rate:
            time_text = f"{duration_text((self._total - self._done) / rate)} left"
        else:
            time_text = "unknown time left"
        share = f"{size_text(self._done)} of {size_text(self._total)} ({self._done / max(self._total, 1):.0%})"
        self.note(f"{self._label}: {share}, {size_text(rate)}/s, {time_text}")

    def __enter__(self) -> Self:
        if self._show:
            self._undo.callback(log.setLevel, log.level)
            log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
            handler = _LogHandler(self)
            log.addHandler(handler)
            self._undo.callback(log.removeHandler, handler)
        return self

    def __exit__(self, *error: object) -> None:
        with self._undo:
            self.end()


class _LogHandler(logging.Handler):
    """Shows what the stores and the cluster log."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(logging.INFO)
        self._progress = progress

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._progress.note(prefix + record.getMessage())


def _bar() -> "rich.progress.Progress":
    from rich import console, progress

    columns = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    label = progress.TextColumn("{task.description:<18}")
    return progress.Progress(label, progress.BarColumn(), *columns, console=console.Console(stderr=True))
