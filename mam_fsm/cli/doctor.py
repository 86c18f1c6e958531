"""`doctor`: what the library finds here, or sees in one pane and why. It sends nothing."""

import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mam_fsm.cli.opening import location, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json
from mam_fsm.errors import MamError
from mam_fsm.text import one_line, printable

if TYPE_CHECKING:
    from mam_fsm.agents.tmux.watching import Watch

#: Seconds that a program has to print its version.
_VERSION_LIMIT = 20
_ADVICE = {
    "ready": "A prompt would be sent now.",
    "busy": "A prompt would wait for the work to end.",
    "draft": "A prompt would wait until the draft is sent or cleared.",
    "dialog": "A prompt would wait until someone answers the dialog.",
}


@click.command("doctor")
@click.argument("pane", required=False)
@click.option("--socket", metavar="PATH|NAME", help="The tmux server's socket.")
@click.option("--profile", metavar="NAME|FILE", help="Default: MAM_INPUT_*, else detected.")
@json_option
def doctor_command(
    pane: str | None, socket: str | None, profile: str | None, as_json: bool
) -> None:
    """Show the registry, CLIs and agents' panes here, or what one pane shows.

    PANE is a target such as work:0.1 or %3. Nothing is typed into it.

    \b
    Examples:
      mam-fsm doctor
      mam-fsm doctor work:0.1
      mam-fsm doctor %3 --profile my-agent.toml --json
    """
    if pane is None:
        _say_overview(socket, profile, as_json)
        return
    from mam_fsm.agents.tmux.pane import Pane, Server
    from mam_fsm.agents.tmux.tmux_agent import choose_profile
    from mam_fsm.agents.tmux.watching import POLL, STEADY, Sight, Watch

    chosen = choose_profile(profile)
    watch = Watch(Pane.find(Server.at(socket), pane), chosen)
    end = time.monotonic() + 4 * STEADY
    watch.see(Sight.of(watch.pane.frame(), chosen))
    while watch.still_for <= STEADY and not watch.is_ready() and time.monotonic() < end:
        time.sleep(POLL)
        watch.see(Sight.of(watch.pane.frame(), chosen))
    found = _findings(watch, "--profile" if profile else "environment" if chosen else "detected")
    if as_json:
        say_json(found)
    else:
        _print(found)


def _say_overview(socket: str | None, profile: str | None, as_json: bool) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from mam_fsm.agents.profile import BUILT_IN

    names = (*BUILT_IN, "tmux", "git")
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(names, pool.map(_program, names), strict=True))
    panes, problem = _panes(socket, profile) if programs["tmux"] else ([], None)
    registry = _registry()
    if as_json:
        say_json(programs | {"panes": panes, "panes_problem": problem, "registry": registry})
        return
    for name, found in programs.items():
        say(f"{name:9} {found['version']}  ({found['path']})" if found else f"{name:9} not found")
    for pane in panes:
        say("pane      {pane}  {profile}, {verdict}, in {folder}".format_map(pane))
    if problem:
        say(f"panes     not listed: {problem}")
    say(f"registry  {registry['location'] or 'unknown'}")
    if registry["advice"]:
        say(f"\n{registry['advice']}")


def _program(name: str) -> dict[str, str] | None:
    from mam_fsm.agents import process

    if (path := shutil.which(name)) is None:
        return None
    ran = process.run_for(_VERSION_LIMIT, [path, "-V" if name == "tmux" else "--version"])
    version = one_line(ran.stdout.strip().partition("\n")[0], 80)
    if ran.status != 0:
        version = f"it {process.ending(ran.status)}"
    return {"path": path, "version": version}


def _panes(socket: str | None, profile: str | None) -> tuple[list[dict[str, Any]], str | None]:
    """Return the panes that hold an agent, and why they could not be listed, if they could not."""
    from mam_fsm.agents.tmux.pane import NoAnswer, Refused
    from mam_fsm.agents.tmux.tmux_agent import agents_in_panes, choose_profile

    try:
        sights = agents_in_panes(socket, choose_profile(profile))
    except (Refused, NoAnswer) as error:
        # It is normal for no default server to be running.
        return [], str(error) if socket or isinstance(error, NoAnswer) else None
    panes = [
        {
            "pane": printable(target),
            "profile": sight.profile and sight.profile.name,
            "verdict": sight.verdict,
            "folder": printable(sight.frame.cwd),
        }
        for target, sight in sights.items()
    ]
    return panes, None


def _registry() -> dict[str, str | None]:
    try:
        name = printable(registry_name())
    except MamError as error:
        return {"location": None, "advice": printable(str(error))}
    return {"location": name, "advice": _how_to_move(location())}


def _how_to_move(where: Path | str) -> str | None:
    from mam_fsm.registry import location

    if not isinstance(where, Path) or where.name != location.IN_PROJECT or not where.is_dir():
        return None
    with suppress(MamError):
        if repository := location.find_repository(where.parent):
            safe = repository[1] / location.IN_GIT
            old, new = (shlex.quote(printable(str(path))) for path in (where, safe))
            if safe.exists():
                return (
                    f"This registry hides the repository's, {new}, whose limits do not hold here. "
                    f"When you no longer need its jobs:\n  rm -r {old}"
                )
            return (
                "`git clean -xfd` would delete this registry, with its jobs and limits. "
                f"While nothing uses it, move it:\n  mv {old} {new}"
            )
    return None


def _findings(watch: "Watch", source: str) -> dict[str, Any]:
    from mam_fsm.agents.screen import plain_rows

    sight = watch.sight
    assert sight
    frame = sight.frame
    return {
        "pane": printable(watch.pane.name),
        "id": watch.pane.id,
        "size": [frame.width, frame.height],
        "command": printable(frame.command),
        "folder": printable(frame.cwd),
        "title": printable(frame.title),
        "cursor": {"x": frame.x, "y": frame.y, "visible": frame.cursor_visible},
        "profile": sight.profile and sight.profile.name,
        "profile_source": sight.profile and source,
        "verdict": sight.verdict,
        "why": printable(watch.why()),
        "would_send": watch.is_ready(),
        "draft": sight.reading.draft,
        "lines": [{"row": row, "text": text} for row, text in sight.reading.lines],
        "screen": plain_rows(frame.screen),
    }


def _print(found: dict[str, Any]) -> None:
    cursor, (width, height) = found["cursor"], found["size"]
    profile = f"{found['profile']} ({found['profile_source']})" if found["profile"] else "none"
    hidden = "" if cursor["visible"] else ", hidden"
    say(f"pane     {found['pane']} ({found['id']}), {width}x{height}")
    say(f"program  {found['command']}, in {found['folder'] or 'an unknown folder'}")
    say(f"title    {found['title']}")
    say(f"cursor   row {cursor['y']}, column {cursor['x']}{hidden}")
    say(f"profile  {profile}")
    say(f"verdict  {found['verdict']}: {found['why']}")
    # When no row decided it, the bottom of the screen is where a profile would have looked.
    deciding = [(line["row"], line["text"]) for line in found["lines"]]
    last = [(row, text) for row, text in enumerate(found["screen"]) if text][-8:]
    if deciding or last:
        say("\nDecided by:" if deciding else "\nThe screen ends in:")
    for row, text in deciding or last:
        say(f"{row:>4} | {text}")
    held_back = found["verdict"] == "ready" and not found["would_send"]
    advice = None if held_back else _ADVICE.get(found["verdict"])
    say(f"\n{advice or 'Nothing would be typed here.'}")
