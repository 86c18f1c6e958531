"""Keeping the passwords in a PostgreSQL URL from child processes, and out of what is stored.

A child must still connect, so its URL names a private libpq password file instead. The file is
removed when this process exits, so a child that opens the registry reads the file at once, and
writes one for its children.
"""

import atexit
import json
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlencode

from mam_fsm import inside, locks
from mam_fsm.errors import RegistryError

_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key")
# As in libpq, the user and the password end at the first @, unless a / comes before it.
_URL = re.compile(
    r"(?P<scheme>postgres[\w+]*://)(?:(?P<user>[^@/:]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>[^?]*)\??(?P<query>.*)",
    re.DOTALL,
)
#: The first line of our files. libpq takes it for a comment, and has no line for `sslpassword`.
_HEADER = "#mam-fsm "
#: A shorter password, such as "postgres", can be part of a variable or an answer by chance.
_UNMISTAKABLE = 12

#: The URLs of the registries that this process has opened.
opened: set[str] = set()
#: This process's files and their locks, by content.
_files: dict[str, tuple[Path, locks.UninheritedFile | None]] = {}


def split(url: str) -> tuple[str, dict[str, str]]:
    """Return the URL with no password and no `passfile`, and those parameters by name."""
    parts = _URL.fullmatch(url)
    assert parts
    taken, others = {"password": unquote(parts["password"] or "")}, []
    for pair in filter(None, parts["query"].split("&")):
        name, _, value = map(unquote, pair.partition("="))
        if name in (*_SECRETS, "passfile"):
            taken[name] = value
        else:
            others.append(pair)
    user = f"{parts['user']}@" if parts["user"] else ""
    query = f"?{'&'.join(others)}" if others else ""
    bare = f"{parts['scheme']}{user}{parts['place']}{query}"
    return bare, {name: value for name, value in taken.items() if value}


def restored(url: str) -> str:
    """Undo `child_variables`: put the passwords from one of our files back in the URL."""
    bare, taken = split(url)
    if (path := taken.pop("passfile", "")).endswith(".mam-fsm-pgpass"):
        with suppress(OSError, ValueError):  # libpq then says that it has no password
            header = Path(path).read_text("utf-8").partition("\n")[0]
            return _with_parameters(bare, dict(parse_qsl(header.removeprefix(_HEADER))) | taken)
    return url


def child_variables(url: str, is_detached: bool) -> dict[str, str | None]:
    """Name the registry without its passwords, and take them out of every other variable."""
    bare, taken = split(url)
    if inherited := os.environ.get("PGPASSWORD"):
        taken.setdefault("password", inherited)
    secrets = {taken[name] for name in _SECRETS if name in taken}
    if not secrets:
        return {inside.REGISTRY: url}

    changes: dict[str, str | None] = {}
    for name, value in os.environ.items():
        if _URL.fullmatch(value.strip()):
            other, its_own = split(value.strip())
            if secrets & {*its_own.values()}:
                changes[name] = _with_file(other, its_own, is_detached)
        elif any(_reveals(name, form, s) for s in secrets for form in (value, unquote(value))):
            changes[name] = None
    changes[inside.REGISTRY] = theirs = _with_file(bare, taken, is_detached)
    if "PGPASSWORD" in changes:  # the child's other databases may need it
        changes["PGPASSFILE"] = split(theirs)[1]["passfile"]
    return changes


def pane_variables() -> dict[str, str | None]:
    """The same for a program that has no job yet, and so may meet any registry that we know."""
    changes: dict[str, str | None] = {}
    named = os.environ.get(inside.REGISTRY, "")
    for url in filter(_URL.fullmatch, {named, *opened}):
        found = child_variables(url, is_detached=True)
        if url != named or found[inside.REGISTRY] == url:
            del found[inside.REGISTRY]
        changes |= found
    return changes


def spellings(where: Path | str) -> list[str]:
    """Return a registry's passwords as a program may print them, the longest first."""
    if isinstance(where, Path):
        return []
    taken = {"password": os.environ.get("PGPASSWORD", "")} | split(where)[1]
    secrets = {*filter(None, map(taken.get, _SECRETS))}
    # The URL may encode only some of a password's characters.
    parts = _URL.fullmatch(where)
    assert parts
    as_typed = [parts["password"] or "", *re.findall("=([^&]*)", parts["query"])]
    found = {form for form in as_typed if unquote(form) in secrets}
    for secret in secrets:
        for form in (secret, quote(secret, safe=""), quote_plus(secret), _for_pgpass(secret)):
            found |= {form, json.dumps(form, ensure_ascii=False)[1:-1]}
    return sorted(found, key=len, reverse=True)


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def hidden(text: str) -> str:
    """Mask the opened registries' passwords in text that is to be stored or passed to an agent.

    Unlike a record of output, such text is acted on, so a password that may be a word is masked
    only where it stands as a password.
    """
    for url in tuple(opened):
        for secret in spellings(url):
            text = re.sub(_as_password(secret), r"\1***", text)
    return text


def _as_password(secret: str) -> str:
    """Return a pattern for the secret where it is beyond doubt. Group 1 is what leads up to it."""
    exact = re.escape(secret)
    if len(secret) >= _UNMISTAKABLE:
        return f"(){exact}"
    label = r"""(?i:password)['"]?\s*[=:]\s*['"]?"""
    return rf"(:(?={exact}@)|\*:|{label}){exact}(?![\w-])"


def _for_pgpass(password: str) -> str:
    return re.sub(r"[:\\]", r"\\\g<0>", password)


def _reveals(name: str, value: str, secret: str) -> bool:
    if value == secret and len(secret) < _UNMISTAKABLE:
        return bool(re.search("PASS|SECRET|_PWD?$", name.upper()))
    return bool(re.search(_as_password(secret), value))


def _with_parameters(url: str, parameters: dict[str, str]) -> str:
    return url + ("&" if "?" in url else "?") + urlencode(parameters, quote_via=quote)


def _with_file(bare: str, taken: dict[str, str], is_detached: bool) -> str:
    content = f"{_HEADER}{urlencode(taken)}\n"
    if password := taken.get("password"):
        content += f"*:*:*:*:{_for_pgpass(password)}\n"
    try:
        path = _lasting_file(bare, content) if is_detached else _own_file(content)
    except OSError as error:
        raise RegistryError(
            f"cannot write the registry's password file for child processes: {error}; "
            "set TMPDIR to a writable folder, or move the password to ~/.pgpass"
        ) from error
    return _with_parameters(bare, {"passfile": str(path)})


def _draft(content: str) -> Path:
    import tempfile

    fd, name = tempfile.mkstemp(prefix="mam-fsm-")
    with os.fdopen(fd, "w", encoding="utf-8") as file:
        file.write(content)
    return Path(name)


def _lasting_file(bare: str, content: str) -> Path:
    """Nobody knows when a detached command ends, so its file stays. A URL has only one."""
    draft = _draft(content)
    name = f"detached-{os.geteuid()}-{zlib.crc32(os.fsencode(bare)):08x}.mam-fsm-pgpass"
    return draft.replace(draft.with_name(name))


@locks.without_forks
def _own_file(content: str) -> Path:
    if content not in _files or not _files[content][0].exists():
        draft = _draft(content)
        # Each process keeps its files locked, so an unlocked one is a killed process's.
        for old in draft.parent.glob("mam-fsm-*.mam-fsm-pgpass"):
            with suppress(OSError):
                if old.lstat().st_uid == os.geteuid():
                    locks.is_locked(old, else_remove=True)
        lock = locks.lock(draft)
        _files[content] = draft.replace(draft.with_suffix(".mam-fsm-pgpass")), lock
    return _files[content][0]


@atexit.register
def _remove_files() -> None:
    for path, _ in _files.values():
        path.unlink(missing_ok=True)


os.register_at_fork(after_in_child=_files.clear)
