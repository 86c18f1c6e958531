"""The built-in profiles on the screens of real agents, which tests/lab/capture.py takes."""

import re

import pytest

from mam_fsm import Profile
from mam_fsm.agents.profile import BUILT_IN
from mam_fsm.agents.screen import plain_rows
from tests.agents import captures
from tests.lab.releases import OTHERS, PINNED

RELEASES = {path.stem: list(captures.read(path)) for path in sorted(captures.FOLDER.glob("*.txt"))}
PINNED_RELEASES = [f"{name}-{version}" for name, version in PINNED.items()]

#: The screens that cannot tell, as docs/profiles.md lists them: a pattern of "release label",
#: the verdict with the title and cursor, and that from the text alone.
CANNOT_TELL = [
    ("codex-0.93.0 busy-stream.*", "ready", "ready"),
    ("codex-0.135.0 busy-stream.*", "busy", "ready"),
    ("codex-(0.169.0|0.177.3) draft-tall", "unknown", "unknown"),
    ("claude-2.1.159 busy-stream-stalled-40col", "busy", "ready"),
    ("claude-2.1.29 busy-.*40col", "busy", "unknown"),
    ("claude-2.1.29 (draft|ready)-40col", "unknown", "unknown"),
]

each_release = pytest.mark.parametrize("release", RELEASES)
each_pinned = pytest.mark.parametrize("release", PINNED_RELEASES)


def profile_of(release):
    return Profile.named(release.partition("-")[0])


def find(release, label):
    return next(capture for capture in RELEASES[release] if capture.label == label)


def read(release, capture):
    _, width, cursor, title, screen = capture
    return profile_of(release).read(screen, title=title, cursor=cursor, width=width)


def expected(release, label, *, text_alone=False):
    for pattern, *verdicts in CANNOT_TELL:
        if re.fullmatch(pattern, f"{release} {label}"):
            return verdicts[text_alone]
    return label.partition("-")[0]


def test_every_listed_release_has_been_captured_to_the_end():
    for name in BUILT_IN:
        for version in [PINNED[name], *OTHERS[name]]:
            assert RELEASES[f"{name}-{version}"][-1].label == "ready-40col"


@each_release
def test_screens_are_read_with_their_title_and_cursor(release):
    verdicts = {capture.label: read(release, capture).verdict for capture in RELEASES[release]}
    assert verdicts == {label: expected(release, label) for label in verdicts}


@each_release
def test_work_that_cannot_be_seen_is_never_ready_without_stillness(release):
    for capture in RELEASES[release]:
        reading = read(release, capture)
        if reading.verdict == "ready" and not capture.label.startswith("ready"):
            assert reading.needs_stillness, capture.label


@each_release
def test_screens_are_read_from_their_text_alone(release):
    classify = profile_of(release).classify
    verdicts = {capture.label: classify(capture.screen) for capture in RELEASES[release]}
    assert verdicts == {label: expected(release, label, text_alone=True) for label in verdicts}


@each_release
def test_without_colour_only_a_suggested_prompt_reads_differently(release):
    classify = profile_of(release).classify
    for label, *_, screen in RELEASES[release]:
        plain = "\n".join(plain_rows(screen))
        is_suggested = re.search(r"^❯ Mock reply finished\.$", plain, re.MULTILINE)
        assert classify(plain) == ("draft" if is_suggested else classify(screen)), label


@pytest.mark.parametrize("release", [name for name in RELEASES if not name.endswith("more")])
def test_the_draft_is_read_whole_at_any_width_and_during_work(release):
    def words(label):
        return " ".join(read(release, find(release, label)).draft.split())

    wanted = "Please fix the failing test in the parser module and then report back [[think 4]]"
    assert words("draft-170col") == words("draft-60col") == wanted
    if expected(release, "draft-40col") == "draft":
        assert re.fullmatch(rf"{re.escape(wanted)} .*stream.*3]]", words("draft-40col"))
    if expected(release, "draft-tall") == "draft":
        assert words("draft-tall").endswith("end")
    assert words("busy-with-draft") == "Second"
    assert words("busy-thinking") == ""
    large = words("draft-large-paste")
    assert re.fullmatch(profile_of(release).chip, large) or large.endswith("dolor end")


@each_release
def test_the_agent_is_detected_by_its_box_and_never_mistaken(release):
    for capture in RELEASES[release]:
        found = Profile.detect(capture.screen, title=capture.title, command="node")
        has_box = expected(release, capture.label, text_alone=True) not in ("dialog", "unknown")
        assert found == profile_of(release) or (found is None and not has_box), capture.label


@each_release
def test_no_other_agent_s_screen_takes_a_prompt(release):
    for other in set(map(Profile.named, BUILT_IN)) - {profile_of(release)}:
        assert {other.read(capture.screen).draft for capture in RELEASES[release]} == {None}


@each_release
def test_a_shell_left_under_the_last_frame_is_not_ready(release):
    for capture in RELEASES[release]:
        screen = f"{capture.screen.rstrip()}\nuser@host:~/demo$ "
        assert profile_of(release).classify(screen) not in ("ready", "draft"), capture.label


@each_release
def test_a_half_drawn_dialog_takes_no_keys(release):
    classify = profile_of(release).classify
    for label, _, cursor, _, screen in RELEASES[release]:
        if label.startswith("dialog-permission"):
            rows = screen.split("\n")
            for part in ("\n".join(rows[:n]) for n in range(len(rows))):
                assert classify(part, cursor=cursor) in ("dialog", "unknown"), part
                assert classify(part) != "ready", part


@pytest.mark.parametrize(
    ("name", "mark", "shell_mark"),
    [
        ("claude", "❯", "!"),
        ("codex", "›", "!"),
        ("gemini", ">", "!"),
        ("opencode", "Build", "Shell"),
    ],
)
def test_an_empty_box_in_shell_mode_is_not_ready(name, mark, shell_mark):
    screen = find(f"{name}-{PINNED[name]}", "ready-after-turn").screen
    before, _, after = screen.rpartition(mark)
    assert Profile.named(name).classify(before + shell_mark + after) == "unknown"


def test_a_draft_whose_start_has_scrolled_away_is_marked_as_cut():
    release = f"claude-{PINNED['claude']}"
    cut = [capture.label for capture in RELEASES[release] if read(release, capture).is_cut]
    assert cut == ["draft-tall"]


def test_gemini_s_box_is_found_in_a_terminal_without_colour():
    screen = find(f"gemini-{PINNED['gemini']}", "ready-40col").screen
    ruled, edges = re.subn("[▄▀]", "─", screen)
    assert edges and Profile.named("gemini").classify(ruled) == "ready"


@each_pinned
def test_the_words_of_the_hint_are_a_draft_once_typed(release):
    capture = find(release, "ready-fresh")
    x, y, visible = capture.cursor
    rows = plain_rows(capture.screen)
    rows[y] = rows[y].replace("❯", '❯ Try "this"')
    typed = capture._replace(screen="\n".join(rows), cursor=(x + 10, y, visible))
    assert read(release, typed._replace(cursor=capture.cursor)).verdict == "ready"
    assert read(release, typed).verdict == "draft"


def test_a_starting_agent_is_detected_only_by_the_name_of_its_program():
    assert Profile.detect("", command="claude") == Profile.named("claude")
    assert Profile.detect("", command="node") is None
    assert Profile.detect("user@host:~$ ls\nREADME.md\n❯ \n", command="zsh") is None
