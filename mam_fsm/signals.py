"""Signal handlers, for as long as a command has a job to end."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

#: The signals that ask a command to stop.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Handle signals within the block. One that was ignored, as under nohup, stays so."""
    before = {
        number: signal.signal(number, lambda caught, _: handler(caught))
        for number in numbers
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def fatal(numbers: Iterable[int]) -> AbstractContextManager[None]:
    """Within the block, these signals kill the process, with nothing tidied up."""

    def die(number: int) -> None:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    return handling(numbers, die)


class Interrupted(KeyboardInterrupt):
    """A signal asked the command to stop. A scope cancels its job for it, as for Ctrl-C."""

    def __init__(self, number: int) -> None:
        super().__init__(f"by {signal.Signals(number).name}")
        self.number = number

    def leave(self) -> NoReturn:
        """Exit as a command does after this signal: by SIGINT itself, and else with status 1."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        sys.exit(1)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` at the first stop signal. Later ones must not cut the tidying short."""
    caught: list[int] = []

    def interrupt(number: int) -> None:
        caught.append(number)
        if len(caught) == 1:
            raise Interrupted(number)

    with handling(STOPS, interrupt):
        yield
