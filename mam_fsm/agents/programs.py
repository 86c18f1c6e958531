"""Reading from a command's words which programs and scripts it runs."""

import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, groupby, pairwise
from pathlib import PurePath

_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|ruby|perl")
#: Programs whose arguments name another program to run.
_WRAPPER = re.compile(
    r"env|exec|command|timeout|time|nice|nohup|stdbuf|flock|xvfb-run|dotenv"
    r"|uv|poetry|pdm|pipenv|hatch|pixi|conda|npx|pnpm|yarn|bundle"
)
#: A shell's option that takes a script, such as `-ec`, and one that takes a name, such as `-eo`.
_SCRIPT_OPTION, _NAME_OPTION = re.compile(r"-[a-z]*c[a-z]*"), re.compile(r"[-+][a-z]*o|-[WX]")
#: What may come before the program in one of a script's commands.
_LEADS_IN = re.compile(r"\w+=.*|!|\{|if|then|else|elif|while|until|do", re.DOTALL)


def run_by(argv: Sequence[str]) -> Iterator[str]:
    """Yield the paths of the programs and scripts that a command runs."""
    if "/" in argv[0]:
        yield argv[0]
    if _WRAPPER.fullmatch(PurePath(argv[0]).name):
        yield from _behind_wrapper(argv)
    for place, word in enumerate(argv):
        if _INTERPRETER.fullmatch(PurePath(word).name):
            yield from _given_to_interpreter(argv[place:])


def _behind_wrapper(argv: Sequence[str]) -> Iterator[str]:
    """Each wrapper has options of its own, so its program is known by being one that can run."""
    for place, (before, word) in enumerate(pairwise(argv), 1):
        may_be_a_value = before.startswith("-") and "/" not in word
        if before == "run" and word.endswith(".py"):
            yield word
        elif shutil.which(word) and not may_be_a_value:
            yield from run_by(argv[place:])
            return


def _given_to_interpreter(argv: Sequence[str]) -> Iterator[str]:
    """An interpreter runs its first word that is neither an option nor an option's value."""
    for before, word in pairwise(argv):
        if word.startswith(("-", "+")) or _NAME_OPTION.fullmatch(before):
            continue
        if PurePath(argv[0]).name.endswith("sh") and _SCRIPT_OPTION.fullmatch(before):
            yield from _in_shell_script(word)
        elif before != "-m":  # a module may be the very code that is to be changed
            yield word
        return


def _in_shell_script(script: str) -> Iterator[str]:
    one_line_script = re.sub(r"(^|\s)#.*", "", script).replace("\n", " ; ")
    lexer = shlex.shlex(one_line_script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    # A `cd` may be undone, as by the end of a subshell, so a path may start from any of these.
    folders = [PurePath()]
    with suppress(ValueError):  # an unclosed quote, which the shell will report
        for is_operator, words in groupby(lexer, lambda word: not word.strip(";&|()")):
            argv = [] if is_operator else [*dropwhile(_LEADS_IN.fullmatch, words)]
            if argv[:1] == ["cd"]:
                folders += [folder / argv[-1] for folder in (folders[0], folders[-1])]
            elif argv:
                paths = argv[1:2] if argv[0] in (".", "source") else run_by(argv)
                yield from (str(folder / path) for path in paths for folder in folders)
