"""`logs`: each of a job's turns, with its prompt, what its agent printed, and its answer."""

import time
from collections.abc import Iterator
from itertools import takewhile

import click
from rich.text import Text

from mam_fsm.agents.cli_events import Narrator
from mam_fsm.agents.profile import BUILT_IN, Profile
from mam_fsm.cli import layout, options
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.output import say
from mam_fsm.registry import Entry, Registry, log, passwords, printed
from mam_fsm.text import printable

_REFRESH = 0.5


@click.command("logs")
@options.takes_job
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the job has ended.")
@click.option("--raw", is_flag=True, help="Print a CLI's JSON events as they are.")
@click.option("--profile", metavar="FILE", help="The profile of a CLI that is not built in.")
def logs_command(id: str, follow: bool, raw: bool, profile: str | None) -> None:
    """Print what a job's agents were asked, and what they did.

    \b
    Examples:
      mam-fsm logs 7f3a -f
      mam-fsm logs 7f3a --raw | grep '^{' | jq .type
    """
    reg = existing_registry()
    profiles = [] if raw else [*map(Profile.of, [profile] if profile else BUILT_IN)]
    turns = _Turns(reg, id, profiles)
    while follow and reg.get(id).outcome is None:
        turns.print_news(is_last=False)
        time.sleep(_REFRESH)
    turns.print_news(is_last=True)
    if not turns.starts:
        say(f"job {id} has had no turn", err=True)


class _Turns:
    """A job's turns, and how much of each has been printed. Each dict is keyed by a turn's id."""

    def __init__(self, reg: Registry, id: str, profiles: list[Profile]) -> None:
        self._core, self._row = reg.core, reg.core.current(id)
        self._clis = [profile.headless for profile in profiles if profile.headless]
        self.starts: dict[str, Entry] = {}
        #: Only the turns whose end has yet to be printed have one.
        self._narrators: dict[str, Narrator] = {}
        self._read_up_to: dict[str, int] = {}
        self._after = 0
        self._current: str | None = None

    def print_news(self, *, is_last: bool) -> None:
        entries = [e for e in self._core.read(log.entries, self._row) if "turn" in e.facts]
        starts = {e.facts["turn"]: e for e in entries if e.kind == "turn"}
        ends = {e.facts["turn"]: e for e in entries if e.kind in ("report", "fault")}
        # A turn may have begun between the two reads. Its pieces wait for the next call.
        found = self._core.read(printed.pieces, self._row, self._after)
        found = list(takewhile(lambda piece: piece.turn in starts, found))
        self._after = found[-1].seq if found else self._after
        texts = printed.by_turn(found, self._read_up_to)
        for turn, start in starts.items():
            parts = self._news_of(turn, start, texts.get(turn, ""), ends.get(turn), is_last)
            if text := "".join(parts):
                if turn != self._current:
                    layout.draw([_heading(start)])
                    self._current = turn
                text = passwords.masked(text, passwords.spellings(self._core.where))
                click.echo(printable(text), nl=False)

    def _news_of(
        self, turn: str, start: Entry, text: str, end: Entry | None, is_last: bool
    ) -> Iterator[str]:
        if turn not in self.starts:
            self.starts[turn], self._narrators[turn] = start, Narrator(self._clis)
            yield "".join(f"> {line}\n" for line in start.text.splitlines())
        if narrator := self._narrators.get(turn):
            yield narrator.tell(text, is_last=is_last or end is not None)
            if end:
                del self._narrators[turn]
                word = end.facts.get("verdict") or end.facts.get("reason")
                yield f"=> {word}: {end.text.strip()}\n" if end.text.strip() else f"=> {word}\n"


def _heading(start: Entry) -> Text:
    name, round, agent = (start.facts.get(key) for key in ("name", "round", "agent"))
    words = layout.cell(f"{name}, round {round}: {agent}", "bold")
    return Text.assemble("── ", layout.clock(start.at), "  ", words)
