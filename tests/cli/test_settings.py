"""`mam-fsm.toml`, and the options of a worktree."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import cli

WRITES = "sh -c 'echo $MAM_JOB_ID >>work.txt; echo done'"


def git(*args, cwd="."):
    return subprocess.check_output(["git", *args], cwd=cwd, text=True).strip()


@pytest.fixture
def repo(here, monkeypatch):
    (folder := here / "my project").mkdir()
    monkeypatch.chdir(folder)
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
        monkeypatch.setenv(name, "/dev/null")
    git("init", "-q", "-b", "main")
    git("config", "user.name", "Test"), git("config", "user.email", "test@example.invalid")
    (folder / "src").mkdir()
    (folder / "src/base.txt").write_text("base\n")
    git("add", "."), git("commit", "-qm", "Start")
    return folder


def save(text):
    Path("mam-fsm.toml").write_text(text)


def says(word):
    return f"sh -c 'echo {word} >>asked; echo {'approve' if 'review' in word else 'done'}'"


def asked():
    return Path("asked").read_text().split()


@pytest.mark.parametrize("command", [["work"], ["delegate", "Go"]])
@pytest.mark.parametrize(
    "option",
    [
        *(["--setup", "true"], ["--setup-timeout", "1m"], ["--base", "main"]),
        *(["--protect", "x"], ["--commit-message", "x"], ["--allow-no-change"]),
    ],
)
def test_an_option_of_a_worktree_is_refused_without_one(here, mam, command, option):
    status, _, err = mam(*command, "--worker-cmd", "true", *option)
    assert (status, f"{option[0]} goes with --worktree" in err) == (2, True)
    assert not (here / "jobs").exists()


def test_the_file_gives_a_worktrees_options_and_a_job_cannot_change_them(repo, jobs, mam):
    git("branch", "stable"), git("commit", "-qm", "Later", "--allow-empty")
    save(f"""
        format = 1
        [delegate]
        worktree = true
        base = "stable"
        setup = ["cp /bin/test ./check"]
        setup-timeout = 60
        validate = "./check -f work.txt"
        protect = ["src/**"]
        commit-message = "{{id}}: {{task}}"
        max-rounds = 2
        worker-cmd = "{WRITES}"
    """)
    assert mam("delegate", "Write", "--id", "good").status == 0
    assert git("log", "--format=%s", "mam/good").splitlines() == ["good: Write", "Start"]
    for id, script, objection in (
        ("edits", "echo [delegate] >mam-fsm.toml", "./check -f work.txt"),
        ("guts", "touch work.txt; echo x >src/base.txt", "protected"),
    ):
        status, _, err = mam(
            "delegate", "Go", "--id", id, "--worker-cmd", f"sh -c '{script}; echo done'"
        )
        assert (status, jobs.get(id).reason, objection in err) == (1, "limit", True)


def test_a_flag_replaces_the_files_list_and_agents_of_any_kind(mam):
    save("""
        [delegate]
        worker-agent = "codex"
        reviewer = ["%0", "%1"]
        validate = ["false", "false"]
    """)
    flags = ("--worker-cmd", says("worker"), "--reviewer-cmd", says("reviewer"))
    assert mam("delegate", "Go", *flags, "--validate", says("validator")).status == 0
    assert asked() == ["worker", "validator", "reviewer"]


def test_no_before_an_option_sets_the_files_value_aside(mam, jobs):
    save(f"""
        [delegate]
        worker-cmd = "{says("worker")}"
        worktree = true
        setup = "false"
        validate = "false"
        json = true
    """)
    status, out, _ = mam("delegate", "Go", "--no-worktree", "--no-validate", "--no-json")
    assert (status, out[:4], asked()) == (0, "job ", ["worker"])
    assert mam("list", "--no-json").status == 0


def test_an_error_says_what_the_file_has_set(mam):
    save('[work]\nworker-cmd = "true"\nsetup = "true"\nallow-no-change = false')
    assert "mam-fsm.toml sets worker-cmd, setup)" in mam("work").err


def test_false_is_a_value_for_an_option_with_two_flags(mam, jobs):
    jobs.create(id="live"), jobs.cancel(jobs.create(id="ended").id)
    save("[list]\njson = true\nlive = false")
    assert [job["id"] for job in json.loads(mam("list").out)] == ["ended"]
    assert [job["id"] for job in json.loads(mam("list", "--live").out)] == ["live"]


def test_a_subcommand_has_a_table_within_its_groups(mam, jobs):
    save("[govern.status]\njson = true")
    assert isinstance(json.loads(mam("govern", "status").out), dict)
    save("[govern.staus]\njson = true")
    assert 'did you mean "status"' in mam("govern", "status").err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[wrok]", 'unknown key "wrok"; did you mean "work"?'),
        ("[work]\nsetup_timeout = 1", '[work]: unknown key "setup_timeout"; did you mean "setup-t'),
        ("worktree = true", '"worktree" must be in a command\'s table'),
        ('[work]\nworktree = "no"', '"worktree" must be true or false'),
        ("[work]\nvalidate = true", '"validate" must be a string, or a list of strings'),
        ('[work]\nvalidate = [["make", "test"]]', '"validate" must be a string, or a list'),
        ('[work]\nbase = ["main"]', '"base" must be a string, not'),
        ("[work]\nconcurrency = true", '"concurrency" must be a number'),
        ("[work]\nconcurrency = 1.5", "\"concurrency\": '1.5' is not a valid integer"),
        ('[work]\nsettle = "soon"', '"settle": "soon" is not a time'),
        ('[work]\nvalidate = "a && b"', '"validate": "&&" needs a shell'),
        ("format = 2", "has format 2; this mam-fsm reads `format = 1`"),
        ('format = "1"', "has format '1'; this mam-fsm reads `format = 1`"),
        ("```toml\n[work]\n```", "(at line 1, column 1), where it has '`'"),
        ("[work]\nworktree =\xa0true", r"(at line 2, column 11), where it has '\xa0'"),
        ("[limits]\nusd-per-day = 5", "[limits] would limit nothing"),
        ("[work", "is not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_refused_by_name(here, mam, text, words):
    save(text)
    status, _, err = mam("work", "--until-idle", "--worker-cmd", "true")
    assert (status, words in err, str(here / "mam-fsm.toml") in err) == (2, True, True), err


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[list]\r\njson = true\r\n",
        "[list]\rjson = true\r",
        "# Café\r\n[list]\njson = true",
        "[list]  \n   \njson = true  # for scripts\n\n\n",
    ],
)
def test_the_file_is_read_as_editors_save_it(mam, jobs, text):
    Path("mam-fsm.toml").write_bytes(text.encode())
    assert mam("list").out == "[]\n"


def test_a_file_in_utf_16_is_refused_with_the_way_out(mam):
    Path("mam-fsm.toml").write_text("[list]\njson = true", "utf-16")
    assert "save it as UTF-8" in mam("list").err


@pytest.mark.parametrize(
    ("name", "says"), [("codex.", "cannot read codex."), ("\uff43odex", 'did you mean "codex"')]
)
def test_a_misspelt_agent_in_the_file_is_refused_by_name(mam, name, says):
    save(f'[work]\nworker-agent = "{name}"')
    status, _, err = mam("work", "--until-idle")
    assert (status, says in err) == (2, True), err


def test_a_message_in_any_script_is_committed_as_written_under_an_ascii_locale(repo, monkeypatch):
    message = "Mië\xa0Пиро 电喇 ✅"
    save(f'[delegate]\nworktree = true\ncommit-message = "{message}"\nworker-cmd = "{WRITES}"')
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    ran = cli("delegate", "Go", "--id", "a")
    assert ran.returncode == 0, ran.stderr
    assert git("log", "-1", "--format=%s", "mam/a") == message


@pytest.mark.parametrize("place", [".", "src", "new"])
def test_a_jobs_folder_has_the_users_registry_and_settings(repo, mam, monkeypatch, place):
    monkeypatch.delenv("MAM_REGISTRY_DIR")
    assert mam("delegate", "Go", "--id", "a", "--worktree", "--worker-cmd", WRITES).status == 0
    save("[status]\njson = true")
    monkeypatch.chdir(repo.with_name("my project.mam-worktrees") / "a")
    save("[status]\njson = false")
    Path(place).mkdir(exist_ok=True), monkeypatch.chdir(place)
    assert json.loads(mam("status", "a").out)["state"] == "completed"
    repo.rename(repo.with_name("moved"))
    assert f"its checkout {repo} is gone" in mam("create").err
