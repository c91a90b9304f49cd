"""Turns a signal into a request to save a checkpoint and stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

# Slurm announces its time limit with SIGUSR1 or SIGUSR2.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class StopRequested(BaseException):
    """A signal stopped training after all work was saved. Like KeyboardInterrupt, it is no job's failure."""

    def __init__(self, received: signal.Signals) -> None:
        super().__init__(received)
        self.received = received


class SignalHandler:
    """A context manager that records `STOP_SIGNALS` instead of stopping. A second Ctrl-C stops at once.

    Only the main thread can receive signals, so it does nothing in any other thread.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in signal.Signals:
            if number.name not in STOP_SIGNALS:
                continue
            handler = signal.getsignal(number)
            under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
            if handler is not None and not under_nohup:  # None: set outside Python, so not restorable
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def stop_if_received(self) -> None:
        if self.received is not None:
            raise StopRequested(self.received)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or signal.Signals(number)
