"""Stops a command on Ctrl-C, SIGTERM or SIGHUP.

Raising `KeyboardInterrupt` from the handler is not enough. Python drops an exception that is raised
in a finalizer, and C code such as `numpy.fromfile` can drop it or raise another in its place. So
the handler also records the signal, and the interrupt is raised again later.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from samegraph.errors import ModelFailure, UsageError

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
_received: list[int] = []


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """End the `with` block with `KeyboardInterrupt` if one of the signals arrives."""
    if not _is_main_thread():  # only that thread may set handlers
        yield
        return
    previous = {}
    try:
        for number in _SIGNALS:
            # Leave alone a signal that is handled or ignored, as under `nohup`.
            if signal.getsignal(number) in _DEFAULT_HANDLERS:
                previous[number] = signal.signal(number, _record_and_interrupt)
        yield
        raise_if_interrupted()
    except (UsageError, ModelFailure, OSError):
        raise  # the user must hear of these, such as a full disk while the results are saved
    except Exception:
        raise_if_interrupted()
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` if a signal has arrived and the main thread is not yet stopping."""
    is_cleaning_up = isinstance(sys.exception(), KeyboardInterrupt)
    if _received and _is_main_thread() and not is_cleaning_up:
        raise KeyboardInterrupt


def _record_and_interrupt(number: int, _frame: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
