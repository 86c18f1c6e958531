"""Every error that the library raises. Each message names the thing, the cause and the way out."""

import math
from collections.abc import Mapping


class MamError(Exception):
    """The base of every error that the library raises."""


class BadInput(MamError, ValueError):
    """An argument or a file is malformed, missing or past a limit. Nothing was changed."""


class SpecError(BadInput):
    """A spec is malformed, or a registry was given one that is not safe."""


class InvalidTransition(MamError):
    """The event has no edge from this state."""


class JobFinished(InvalidTransition):
    """The job has ended, and an ended job never changes."""


class StaleVersion(InvalidTransition):
    """The job has moved on since the version that the sender saw."""


class JobNotFound(MamError, LookupError):
    """No job has this id."""


class JobExists(MamError):
    """A job has this id already."""


class JobOwned(MamError):
    """A living owner has this job."""


class WaitTimeout(MamError, TimeoutError):
    """The wait ran out of time. The job is untouched."""


class RegistryError(MamError):
    """The store cannot be opened, read or written, is damaged, or has a newer format."""


class RegistryBusy(RegistryError):
    """Another writer has held the store for too long."""


class RegistryReplaced(RegistryError):
    """The registry was deleted or replaced while this process used it. Its budgets are gone."""


class AgentError(MamError):
    """A turn went wrong. An agent raises this to choose the `reason` that the job is given.

    `reason` is a word, such as `usage_limit`, and `detail` says what happened. `retry_in` is the
    seconds after which another try could work. `data` is merged into the job's data with the fault.
    """

    def __init__(
        self,
        reason: str,
        detail: str,
        retry_in: float | None = None,
        *,
        data: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(reason, detail)
        is_seconds = isinstance(retry_in, int | float) and not math.isnan(retry_in)
        if retry_in is not None and not is_seconds:
            raise BadInput(f"retry_in must be a number of seconds, not {retry_in!r:.80}")
        self.retry_in = retry_in
        self.reason = reason
        self.detail = detail
        self.data = data

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"
