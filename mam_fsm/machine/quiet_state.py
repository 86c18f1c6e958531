"""The states of the transitions machine that a table steps with."""

from transitions import EventData, State


class QuietState(State):
    """A state with no callbacks, which leaves out transitions' INFO line at each entry and exit.

    The library also tries steps that no job takes, so those lines would mislead a user's log.
    """

    def enter(self, event_data: EventData) -> None:
        pass

    def exit(self, event_data: EventData) -> None:
        pass
