"""Profiles that users write: how they read a screen, and how they are loaded."""

import json
import re

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mam_fsm import BadInput, Profile
from mam_fsm.agents.profile import BUILT_IN

RULE = "─" * 30
BARE = Profile(prompt=r"^> ", busy="working", dialog=r"Proceed\?")
RULED = Profile(
    prompt="❯", placeholder="Type here", rule="─{10,}", busy="working", dialog=r"Proceed\?"
)


def ruled(text, above="", below=""):
    return f"{above}\n{RULE}\n❯ {text}\n{RULE}\n{below}\n\n\n"


@pytest.mark.parametrize(
    ("screen", "verdict", "draft"),
    [
        ("", "unknown", None),
        ("starting up", "unknown", None),
        (">", "ready", ""),
        ("\x1b[1;32m> \x1b[0m\r\n\r\n", "ready", ""),
        (">\n\nmodel: big", "ready", ""),
        ("> fix it", "draft", "fix it"),
        ("> fix it\n  and keep working", "draft", "fix it\nand keep working"),
        ("> fix it\nworking\nall done\n>", "ready", ""),
        ("> keep working\n  on working\n>", "ready", ""),
        ("> fix it\nProceed? y\nall done\n>", "ready", ""),
        ("> fix it\nworking", "busy", None),
        ("working\n\n> next", "busy", "next"),
        (">\n\nworking", "busy", ""),
        ("> fix it\nthinking", "unknown", None),
        (">\nthinking", "unknown", None),
        ("> fix it\nProceed? [Y/n]", "dialog", None),
        ("Proceed?\n  rm -r build\n> 1. Yes\n  2. No", "dialog", None),
        (">\n\nuser@host:~$", "unknown", None),
    ],
)
def test_a_bare_prompt_is_read_from_the_text_alone(screen, verdict, draft):
    reading = BARE.read(screen)
    assert (reading.verdict, reading.draft) == (verdict, draft)


@pytest.mark.parametrize(
    ("screen", "cursor", "verdict", "draft"),
    [
        (">\nmodel: big", (2, 0), "ready", ""),
        (">\n  ? for help", (2, 0), "ready", ""),
        ("> fix it", (8, 0), "draft", "fix it"),
        ("> fix it", (0, 1), "unknown", None),
        (">", (0, 1), "unknown", None),
        (">\n\nmodel: big", (0, 9, False), "ready", ""),
        ("> 0123456789abcdefgh\nworking on", (10, 1), "draft", "0123456789abcdefgh\nworking on"),
        ("> 작업을시작하세요요\n끝", (2, 1), "draft", "작업을시작하세요요\n끝"),
        ("> 0123456789abcdefgh\nijk", (0, 2), "unknown", None),
    ],
)
def test_the_cursor_tells_a_wrapped_draft_from_an_entered_line(screen, cursor, verdict, draft):
    reading = BARE.read(screen, cursor=cursor, width=20)
    assert (reading.verdict, reading.draft) == (verdict, draft)


@pytest.mark.parametrize(
    ("prompt", "mark"), [(r"^>\s*$", ">"), ("^>>> ?$", ">>>"), (r"^bot\$", "bot$")]
)
def test_a_prompt_written_for_the_empty_box_still_finds_a_draft(prompt, mark):
    assert Profile(prompt).classify(mark) == "ready"
    assert Profile(prompt).read(f"{mark} fix it").draft == "fix it"


def test_a_pasted_draft_runs_down_to_the_cursor():
    pasting = attrs.evolve(BARE, paste=True)
    assert pasting.read("> one\n\nkeep working\nend", cursor=(3, 3)).verdict == "draft"
    assert pasting.classify("> one\nworking", cursor=(7, 1)) == "busy"
    assert pasting.classify("> one\nProceed?", cursor=(9, 1)) == "dialog"


@pytest.mark.parametrize(
    ("screen", "verdict", "draft"),
    [
        (ruled(""), "ready", ""),
        (ruled("Type here to start"), "ready", ""),
        (ruled("", below="context 100%"), "ready", ""),
        (ruled("", below="  spent 0.12$"), "ready", ""),
        (ruled("", above="❯ old\nworking\nfinished"), "ready", ""),
        (ruled("", above="❯ keep working"), "ready", ""),
        (ruled("", above="Proceed?\n\nfinished"), "ready", ""),
        (ruled("keep working. Proceed?"), "draft", "keep working. Proceed?"),
        (ruled("one\n\n  ❯"), "draft", "one\n\n❯"),
        (ruled("\n  two"), "draft", "two"),
        (ruled("", above="working\n"), "busy", ""),
        (ruled("next", below="working"), "busy", "next"),
        (ruled("", above="Proceed?\n1. Yes\n2. No"), "dialog", None),
        (ruled("", below="Proceed?"), "dialog", None),
        (f"❯ old\n\n{RULE}\nProceed?\n❯ 1. Yes\n  2. No", "dialog", None),
        (f"{RULE}\n❯\n\nfooter", "ready", ""),
        (f"❯\n{RULE}\nfooter", "ready", ""),
        (f"❯ old\n\nreply\n{RULE}", "unknown", None),
        (f"{RULE}\n❯ old\n\nreply\n❯ new", "unknown", None),
        (f"{RULE}\n\n❯\n\n{RULE}", "ready", ""),
        (ruled("", below="Pick one\n❯ Go on"), "unknown", None),
        (ruled("", below="bash-5.2$"), "unknown", None),
        ("❯", "unknown", None),
    ],
)
def test_a_ruled_box_is_told_from_the_transcript(screen, verdict, draft):
    reading = RULED.read(screen)
    assert (reading.verdict, reading.draft) == (verdict, draft)


def test_the_sides_of_a_box_are_not_a_draft():
    assert RULED.classify(f"╭{RULE}╮\n│ ❯      │\n╰{RULE}╯") == "ready"
    assert RULED.read(f"╭{RULE}╮\n│ ❯ one  │\n│   two  │\n╰{RULE}╯").draft == "one\ntwo"


def test_a_title_outranks_an_empty_box():
    profile = Profile(prompt="^> ", busy_title="^busy", dialog_title="^asking")
    verdicts = [profile.classify(">", title=title) for title in ("idle", "busy", "asking")]
    assert verdicts == ["ready", "busy", "dialog"]


def test_without_a_sign_of_work_only_a_still_screen_is_ready():
    assert Profile(prompt="^> ").read(">").needs_stillness
    assert not BARE.read(">").needs_stillness


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("\x1b[2mrun the tests\x1b[0m", "ready"),
        ("\x1b[7mr\x1b[0;2mun the tests", "ready"),
        ("run\x1b[2m the tests", "draft"),
        ("\x1b[2m\x1b[22mrun the tests", "draft"),
        ("\x1b[38;5;2mgreen", "draft"),
        ("\x1b[38;2;2;2;2mblack", "draft"),
    ],
)
def test_dim_text_is_a_hint_only_if_the_profile_says_so(text, verdict):
    assert Profile(prompt="^> ", dim_placeholder=True).classify(f"> {text}") == verdict
    assert Profile(prompt="^> ").classify(f"> {text}") == "draft"


def test_a_reading_names_the_rows_that_decided_it():
    assert RULED.read(ruled("", below="working")).lines == ((4, "working"),)
    assert RULED.read(ruled("hello")).lines == ((2, "❯ hello"),)


PIECES = ["\n", "\n\n", "  ", "> ", "❯ ", "› ", "┃", RULE, "working", "\x1b[2m", "\x1b", "한", "$"]


@given(
    profile=st.sampled_from([BARE, RULED, *map(Profile.named, BUILT_IN)]),
    screen=st.lists(st.sampled_from(PIECES), max_size=30).map("".join),
    cursor=st.none() | st.tuples(st.integers(0, 50), st.integers(0, 50), st.booleans()),
)
def test_any_screen_gets_a_verdict_that_fits_its_draft(profile, screen, cursor):
    reading = profile.read(screen, cursor=cursor)
    assert reading.verdict in ("ready", "busy", "draft", "dialog", "unknown")
    assert reading.verdict != "ready" or reading.draft == ""
    assert reading.verdict != "draft" or reading.draft


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, '"prompt" must be a regex'),
        ({"busy": "("}, '"busy" is not a valid regex'),
        ({"busy": ["a", "b"]}, '"busy" must be a regex'),
        ({"paste": "false"}, '"paste" must be true or false'),
        ({"enter_gap": float("nan")}, '"enter_gap" must be a number of seconds'),
        ({"inline_lines": 0}, '"inline_lines" must be a whole number'),
        ({"interrupt": ["-X"]}, "tmux key names"),
        ({"clear": 3}, "tmux key names"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, cause):
    with pytest.raises(BadInput, match=cause):
        Profile(**{"prompt": ">"} | fields)


def test_fields_may_be_given_in_their_everyday_forms():
    profile = Profile(re.compile("^> "), busy=re.compile("Busy", re.I), dialog="", clear="C-u")
    assert profile == Profile("^> ", busy="(?i)Busy", clear=("C-u",))
    assert len({profile, attrs.evolve(profile, clear=["C-u"])}) == 1


def test_a_compiled_regex_keeps_its_flags():
    profile = Profile(re.compile(r"^ bot >  # the mark", re.X | re.I))
    assert profile.classify("BOT> half a thought") == "draft"


def test_an_unknown_name_gets_a_suggestion():
    assert Profile.named("Codex").name == "codex"
    with pytest.raises(BadInput, match='did you mean "claude"'):
        Profile.named("claude-code")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.toml", "prompt = '^❯ '\npaste = true\nclear = ['C-u']\n"),
        ("mine.TOML", "\ufeffformat = 1\r\n\r\nprompt = '^❯ '\r\npaste = true\r\nclear = 'C-u'"),
        ("mine.json", json.dumps({"prompt": "^❯ ", "paste": True, "clear": ["C-u"], "busy": None})),
    ],
)
def test_a_file_gives_the_profile_that_it_spells(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert Profile.load(tmp_path / name) == Profile("^❯ ", paste=True, clear=["C-u"], name="mine")


def test_a_file_can_change_a_built_in_profile(tmp_path):
    (tmp_path / "slow.toml").write_text("extends = 'codex'\nenter_gap = 1")
    expected = attrs.evolve(Profile.named("codex"), enter_gap=1, name="slow")
    assert Profile.load(tmp_path / "slow.toml") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", 'needs "prompt"'),
        ("promt = '>'", 'did you mean "prompt"'),
        ("prompt = '['", "not a valid regex"),
        ("prompt = >", "not valid TOML"),
        ("format = 2\nnew_field = 1", "profile format 2; this mam-fsm reads format 1"),
        ("extends = 'aider'", 'no built-in profile is named "aider"'),
    ],
)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(BadInput, match=f"bad.toml.*{cause}"):
        Profile.load(tmp_path / "bad.toml")


def test_without_a_prompt_variable_there_is_no_profile(monkeypatch):
    monkeypatch.setenv("MAM_INPUT_PROMPT", "")
    monkeypatch.setenv("MAM_INPUT_PLACEHOLDER", "Ask")
    assert Profile.from_env() is None


def test_the_prompt_and_placeholder_variables_are_literal_text(monkeypatch):
    monkeypatch.setenv("MAM_INPUT_PROMPT", "[bot]$ ")
    monkeypatch.setenv("MAM_INPUT_PLACEHOLDER", "(ask...)")
    monkeypatch.setenv("MAM_INPUT_RULE_PATTERN", "={5,}")
    profile = Profile.from_env()
    boxes = ["[bot]$", "[bot]$ (ask...)", "[bot]$ (ask me)", "b"]
    verdicts = [profile.classify(f"=====\n{box}\n=====") for box in boxes]
    assert verdicts == ["ready", "ready", "draft", "unknown"]


def test_the_variables_fill_in_only_what_was_not_passed(monkeypatch):
    monkeypatch.setenv("MAM_INPUT_PROMPT", "%")
    monkeypatch.setenv("MAM_INPUT_PLACEHOLDER", "Ask")
    monkeypatch.setenv("MAM_INPUT_RULE_PATTERN", "=+")
    passed = Profile(">", rule="-+")
    assert Profile.from_env(passed) == Profile(">", rule="-+", placeholder="Ask")


def test_a_bad_rule_variable_is_named(monkeypatch):
    monkeypatch.setenv("MAM_INPUT_PROMPT", ">")
    monkeypatch.setenv("MAM_INPUT_RULE_PATTERN", "(")
    with pytest.raises(BadInput, match="MAM_INPUT_RULE_PATTERN"):
        Profile.from_env()
