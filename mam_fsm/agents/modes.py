"""What a headless CLI is allowed in a turn: its role's mode, the user's own, and a folder's trust.

No CLI is described here: the arguments, files and keys are in `profiles/*.toml`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from mam_fsm.agents import process
from mam_fsm.agents.profile_fields import HeadlessProfile, ModeSettings, Trust
from mam_fsm.agents.turn import Turn
from mam_fsm.files import read_document

Env = Mapping[str, str | None]

_PROFILES = str(Path(__file__).with_name("profiles"))


def all_args(cli: HeadlessProfile, lists: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the profile's `args`, with each of `lists` in the place that names it."""
    # A profile's "--option=" is a default, since a CLI may refuse an option that comes twice.
    given = {f"{arg.partition('=')[0]}=" for arg in lists["{args}"]}
    slots = (slot for slot in cli.args if slot not in given)
    return [word for slot in slots for word in lists.get(slot, _with_paths([slot]))]


def role_args(
    cli: HeadlessProfile, turn: Turn, own_args: Sequence[str], folder: Path, env: Env
) -> list[str]:
    """Return what "{role}" stands for, given the user's own arguments and settings."""
    if _has(own_args, cli.own_permissions):
        return []
    if turn.role == "reviewer":
        tools = () if _has(own_args, cli.own_tools) else cli.reviewer_tools
        return _with_paths([*cli.reviewer, *tools])
    return _with_paths(_worker_args(cli, turn, own_args, folder, env))


def role_env(cli: HeadlessProfile, turn: Turn, own_env: Env) -> dict[str, str | None]:
    """Return the variables of a turn. One that holds the user's JSON settings keeps those too."""
    ours = getattr(cli, f"{turn.role}_env")
    env, users = {**ours, **own_env, **turn.variables()}, process.environment(own_env)
    for name in ours.keys() & users.keys() & set(cli.merged_env):
        env[name] = users[name]  # settings that are not plain JSON are passed on as they are
        with suppress(orjson.JSONDecodeError):
            both = _merged(orjson.loads(users[name]), orjson.loads(ours[name]))
            env[name] = orjson.dumps(both).decode()
    return env


def trust_args(trust: Trust | None, turn: Turn, program: Sequence[str], env: Env) -> Sequence[str]:
    """Return the arguments that trust a job's folder, if the CLI trusts the user's checkout.

    The CLI itself is asked, since its trust can come from files, variables or an editor.
    """
    if not trust or not turn.checkout:
        return ()
    asked = process.run_for(
        turn.job.seconds_left(),
        [*program, *trust.probe],
        cwd=turn.checkout,
        env={**env, "PWD": str(turn.checkout)},
        stop=turn.stop,
    )
    has_answered = asked.status == 0 and not asked.was_cut_short
    if has_answered and not re.search(trust.refusal, asked.stdout + asked.stderr):
        return trust.args
    # The user may have trusted the job's folder itself, so the run is still tried.
    doubt = "does not trust" if has_answered else "did not say whether it trusts"
    turn.job.note(f"The {turn.role} {doubt} {turn.checkout}, so the job's folder gets no trust")
    return ()


def _with_paths(args: Sequence[str]) -> list[str]:
    return [arg.replace("{profiles}", _PROFILES) for arg in args]


def _has(args: Sequence[str], pattern: str | None) -> bool:
    return bool(pattern and any(re.match(pattern, arg) for arg in args))


def _merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merged(below.get(key), value) for key, value in above.items()}


def _worker_args(
    cli: HeadlessProfile, turn: Turn, own_args: Sequence[str], folder: Path, env: Env
) -> Sequence[str]:
    """Return the worker's usual arguments, unless a file of settings has a stricter mode."""
    if not (settings := cli.mode_settings):
        return cli.worker
    variables = process.environment(env)
    user = Path(variables.get("HOME") or Path.home())
    home = folder / (variables.get(settings.home_variable) or user / settings.home)
    modes = _modes_in(home / settings.file, settings)
    if chosen := re.search(settings.profile_arg or "(?!)", "\n".join(own_args), re.MULTILINE):
        file = home / settings.profile_file.replace("{profile}", chosen[1])
        if not file.is_file():
            return ()  # the profile may choose any mode, so the CLI is left to find it
        modes = _modes_in(file, settings) or modes
    for file, key, value in modes:
        if value not in settings.writable:
            turn.job.note(f'The worker keeps {key} = "{value}", from {file}')
            return [arg.replace("{key}", key).replace("{value}", value) for arg in settings.args]
    # The CLI may not trust a project's file, so a mode that such a file names is never passed on.
    for place in {folder, *folder.parents} - {user, home.parent}:
        for file, key, value in _modes_in(place / settings.home / settings.file, settings):
            if value not in settings.writable:
                turn.job.note(f'The worker may only read, since {file} has {key} = "{value}"')
                return cli.reviewer
    return cli.worker


def _modes_in(file: Path, settings: ModeSettings) -> list[tuple[Path, str, str]]:
    """Return the file, the key and the value for each key that chooses a mode."""
    document = read_document(file) if file.is_file() else {}
    return [(file, key, str(document[key])) for key in settings.keys if key in document]
