"""Let Ctrl-C and SIGTERM unwind a job promptly, with its receipts saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from reshard.run.commit.receipts import LAST_SAVE_SECONDS
from reshard.storage import Reader


@contextlib.contextmanager
def stoppable(stores: Sequence[Reader], say: Callable[[str], None]) -> Iterator[None]:
    """SIGTERM becomes SystemExit. A program that has its own handler for either signal keeps it."""
    with contextlib.ExitStack() as undo:

        def interrupt_stores() -> None:
            for store in stores:
                undo.enter_context(store.stopping())

        # Unwinding joins threads, which may be waiting for a store that does not answer.
        impatience = threading.Timer(LAST_SAVE_SECONDS, interrupt_stores)
        impatience.daemon = True

        def stop(number: int, frame: object) -> None:
            if impatience.ident is None:
                impatience.start()
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            raise SystemExit(128 + number)

        for number, default in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == default:
                signal.signal(number, stop)
                undo.callback(signal.signal, number, default)
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            say("Stopped. Run the same command again to continue, or `reshard clean` to give up.")
            raise
        finally:
            impatience.cancel()
