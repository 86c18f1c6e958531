"""The manual stays true: its snippets run, its links lead somewhere, and it misses no name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mam_fsm
from tests.agents.panes import private_tmux
from tests.worktrees.project import new_repository

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
#: Its snippet needs a model, so tests/lab/test_sdk.py runs it.
SDK_GUIDE = ROOT / "docs" / "sdk.md"


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and page != SDK_GUIDE], ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path, request):
    code, work = "\n".join(snippets(page)), tmp_path / "work"
    new_repository(work, "touch schema.sql") if "Worktrees(" in code else work.mkdir()
    (tmp_path / "page.py").write_text(code)
    env = dict(os.environ)
    if "DATABASE_URL" in code:
        env["DATABASE_URL"] = request.getfixturevalue("cluster").new_registry()
    with private_tmux(tmp_path) as tmux:
        env["TMUX"] = f"{tmux.socket},0,0"  # which makes it the default server
        if '"work' in code:
            agent = [sys.executable, str(ROOT / "examples" / "scripted_agent.py")]
            tmux(
                "new-session", "-d", "-s", "work", "-x", "120", "-y", "80", "-c", str(work), *agent
            )
            tmux("split-window", "-t", "work:0", "-c", str(work), *agent)
        subprocess.run([sys.executable, tmp_path / "page.py"], cwd=work, env=env, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_draws_its_own_table_and_lists_every_page(tmp_path, monkeypatch, capsys):
    readme, names = PAGES[0].read_text(), {}
    monkeypatch.chdir(tmp_path)
    exec(snippets(PAGES[0])[0], names)
    assert f"```text\n{capsys.readouterr().out}```" in readme
    assert mam_fsm.diagram(names["FIX"]).strip() in readme
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_reference_has_every_public_name_and_method():
    reference = (ROOT / "docs" / "reference.md").read_text()
    code = " ".join(re.findall(r"`(.+?)`", reference))
    names = {*mam_fsm.__all__, *mam_fsm.aio.__all__, *mam_fsm.testing.__all__}
    for kind in ("Registry", "Scope", "Spec", "Governor", "Policy", "TmuxAgent", "Worktrees"):
        members = vars(getattr(mam_fsm, kind)).items()
        names |= {name for name, member in members if callable(member) and name[0] != "_"}
    assert names - set(re.findall(r"\w+", code)) == set()


TYPED_ANSWERS = """
from typing import Any, assert_type

import mam_fsm.aio


def answers(visit: mam_fsm.Visit, agent: mam_fsm.Agent) -> None:
    assert_type(visit.ask(agent, "Go"), mam_fsm.Report)
    assert_type(visit.ask(agent, "Go", returns=mam_fsm.Usage), mam_fsm.Usage)
    assert_type(visit.ask(agent, "Go", "reviewer", returns=list[str], session="s"), list[str])
    assert_type(visit.ask_all({"a": agent}, "Go", returns=int), dict[str, int])
    either: Any = visit.ask(agent, "Go", returns=int | None)
    assert_type(mam_fsm.read_verdict(str(either), "worker"), mam_fsm.Report)


async def awaited_answers(visit: mam_fsm.aio.Visit, agent: mam_fsm.Agent) -> None:
    assert_type(await visit.ask(agent, "Go"), mam_fsm.Report)
    assert_type(await visit.ask(agent, "Go", returns=list[str]), list[str])
    assert_type(await visit.ask_all({"a": agent}, "Go", returns=int), dict[str, int])
"""


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
@pytest.mark.slow
def test_strict_type_checkers_accept_the_pipeline_and_infer_typed_answers(checker, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(snippets(ROOT / "docs" / "pipeline.md")))
    (tmp_path / "answers.py").write_text(TYPED_ANSWERS)
    (tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    argv = [sys.executable, "-m", *checker, "page.py", "answers.py"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
