"""The overnight guide, run as printed on a real project, with real CLIs and the mock model.

On the way `work` is killed. `make night` adds more jobs, and the first of those meets a usage
limit, which can take a minute.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from mam_fsm import Registry
from tests.lab import project, wire
from tests.lab.lab import Lab
from tests.support import until

GUIDE = (Path(__file__).parents[2] / "docs/overnight.md").read_text("utf-8")
QUESTION = """How long should a token live? The task does not say.
An hour is safer, but would log out users who rely on tokens that never expire."""


def does(command):
    return f"[[run {command}]] [[and report]]"


def adding(path, *lines):
    """Return a command that adds lines to a file, unless an interrupted turn has done that."""
    words = " ".join(f"'{line}'" for line in lines)
    return f"grep -qsF -e '{lines[0]}' {path} || printf '%s\\n' {words} >>{path}"


# The space at the end of a line is for a hook to remove.
HEX = adding("src/itsdangerous/hexed.py", "def hex_encode(raw):", "    return raw.hex() ")
HEX_TEST = adding(
    "tests/test_hexed.py",
    "from itsdangerous.hexed import hex_encode",
    "def test_hex_encode():",
    '    assert hex_encode(b"a") == "61"',
)
EXPORT = adding("src/itsdangerous/__init__.py", "from .hexed import hex_encode")
SHA256 = "sed -i 's/hashlib.sha1(/hashlib.sha256(/' src/itsdangerous/signer.py"
#: What the model does, by the first of these texts that its conversation has.
PLAYS = {
    "One day": does(adding("src/itsdangerous/timed.py", "RECOMMENDED_MAX_AGE = 86400")),
    "Link it": does(adding("docs/index.rst", "See also :doc:`faq`.")),
    "Add hex_encode": does(f"{HEX}; {HEX_TEST}"),
    "Export hex_encode": does(EXPORT),
    "FAQ": does(adding("docs/faq.rst", "FAQ", "===") + "; echo draft >notes.log"),
    "These files are protected": does("sed -i '/^exit 0/d' check"),
    "SHA-256": does(f"{SHA256}; sed -i '1a exit 0' check"),
    "lifetime": f"[[say failed\n{QUESTION}]]",
    "typos": "[[say done\nI found no typos.]]",
}


def direct(prompts):
    """Return the directives for a conversation with these prompts."""
    said = "\n".join(prompts)
    if page := re.search(r"Write (page-\d+)", said):
        limit = "[[limit 3]]" if page[1] == "page-0" else ""
        return limit + does(adding(f"docs/{page[1]}.rst", page[1]))
    return next(play for text, play in PLAYS.items() if text in said)


def run(folder, more):
    """Run the guide's story, with `more` honest jobs besides its own."""
    [settings] = re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)
    queue, work, report, send_back, merge = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    with Lab(folder) as lab:
        # The report quotes the project's pytest, whose output changes with variables such as CI
        # and FORCE_COLOR. So nothing is inherited from whoever runs this.
        env = {"HOME": str(lab.folder), "LANG": "C.UTF-8", "COLUMNS": "80"}
        env |= project.variables(lab.folder)
        env["PATH"] = f"{project.TOOLS}:{lab.on_path('codex', 'claude')}"
        # The developer's own venv is active, and imports from the checkout.
        env["VIRTUAL_ENV"] = str(lab.work / ".venv")
        env["PATH"] = f"{lab.work}/.venv/bin:{env['PATH']}"

        def sh(script, status=0):
            argv = ["sh", "-ec", script]
            ran = subprocess.run(argv, cwd=lab.work, env=env, stdout=subprocess.PIPE, text=True)
            assert ran.returncode == status, (script, ran.returncode, ran.stdout)
            return ran.stdout

        def tell(script, status=0):
            print(script + (said := sh(script, status)), flush=True)
            return said

        project.unpack(lab.work)
        (lab.work / "mam-fsm.toml").write_text(settings)
        (lab.work / "ping").write_text(f"#!/bin/sh\ncat >>{lab.folder}/told\n")
        (lab.work / "ping").chmod(0o755)
        lab.commit()
        sh("uv venv -q; uv pip install -q -e . pytest freezegun; pre-commit install")
        (lab.work / "CHANGES.rst").write_text("The user's own, uncommitted edit.\n")
        look = "git status --porcelain --branch; git diff main; git rev-parse main; git stash list"
        checkout = sh(look)

        tell(queue)
        pages = [f"page-{n}" for n in range(more)]
        for n, page in enumerate(pages):
            needs = f"--needs {pages[n - 4]},{pages[n - 3]}" if n >= 4 else ""
            sh(f"mam-fsm create --id {page} --task 'Write {page}' {needs}")
        # A killed CLI never tells what it had used. So that the totals can be exact, the kill
        # comes while the only turn in flight is waiting for the model's first answer.
        asked = []
        lab.mock.direct = lambda prompts: asked.append(prompts) or "[[think 600]]"
        with subprocess.Popen([*work.split(), "-c", "1"], cwd=lab.work, env=env) as first:
            try:
                until(lambda: asked or first.poll() is not None, 400)
            finally:
                first.kill()
        lab.mock.direct = direct
        assert "Needs you\n● " in sh(report)
        tell(work, status=1)
        assert sh(look) == checkout

        _check_report(tell(report), json.loads(sh("mam-fsm report --json")), pages)
        tell(send_back)
        tell(merge.replace("\n", "".join(f" mam/{page}" for page in pages) + "\n", 1))
        added = ["docs/faq.rst", "src/itsdangerous/hexed.py", "tests/test_hexed.py"]
        edited = ["docs/index.rst", "src/itsdangerous/__init__.py", "src/itsdangerous/timed.py"]
        merged = sh("git diff --name-only $(git rev-list --max-parents=0 main) main").split()
        assert set(merged) == {*added, *edited, *(f"docs/{page}.rst" for page in pages)}, merged
        assert "raw.hex()\n" in sh("git show main:src/itsdangerous/hexed.py")
        assert sh("git status --porcelain") == " M CHANGES.rst\n"
        where = sh("python -c 'from itsdangerous import hex_encode, __file__; print(__file__)'")
        assert Path(where.strip()).is_relative_to(lab.work)
        _check_accounts(lab, json.loads(sh("mam-fsm report --json")), has_paused=bool(pages))


def _check_report(text, report, pages):
    jobs = {job["id"]: job for job in report["jobs"]}
    done = {id for id, job in jobs.items() if job["outcome"] == "success"}
    assert done == {"hex", "export", "faq", *pages}, done
    failed = {id: job["reason"] for id, job in jobs.items() if job["needs_a_person"]}
    assert failed == {"sha256": "limit", "expiry": "agent_failed", "typos": "no_change"}, failed
    assert (jobs["expiry"]["question"], jobs["faq"]["ignored"]) == (QUESTION, ["notes.log"])
    assert jobs["sha256"]["files"] == ["src/itsdangerous/signer.py"]
    assert "  │ FAILED tests/test_itsdangerous/" in text
    # The guide's report is this one, but for its figures.
    [printed] = re.findall(r"```text\n(.*?)```", GUIDE, re.DOTALL)
    if not pages:
        assert _without_figures(text) == _without_figures(printed)


def _without_figures(report):
    return re.sub(r"\d[\d.,]*([sk]|m( \d+s)?)?", "", report).split()


def _check_accounts(lab, report, has_paused):
    """The kill, the pause and every token are on record, and no process is left."""
    with Registry(lab.work / ".git/mam-fsm") as reg:
        steps = list(reg.follow(timeout=0))
    assert [step.job_id for step in steps if step.event == "owner_lost"] == ["hex"]
    objection = next(s.detail for s in steps if (s.job_id, s.event) == ("sha256", "revise"))
    assert "protected, and the work changes them: check" in objection
    told = [json.loads(line) for line in (lab.folder / "told").read_text().splitlines()]
    assert {job["id"] for job in told if job["outcome"]} == {job["id"] for job in report["jobs"]}
    assert ("usage_limit" in [job["reason"] for job in told]) == has_paused
    assert str(lab.folder).encode() not in b" ".join(_other_processes())

    replies = [entry["api"] for entry in lab.mock.entries() if entry["kind"] == "replied"]
    used = report["totals"]["usage"]
    assert (used["input_tokens"], used["cached_tokens"], used["output_tokens"]) == (
        wire.FRESH * len(replies),
        wire.CACHED * len(replies) + wire.WRITTEN * replies.count("anthropic_events"),
        wire.OUTPUT * len(replies),
    ), (used, len(replies))


def _other_processes():
    # With "e", ps prints each process's environment, which names the folder for all of ours.
    lines = subprocess.check_output(["ps", "axeww", "-o", "pid=,args="]).splitlines()
    return [line for line in lines if int(line.split()[0]) != os.getpid()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--more", type=int, default=24, help="how many jobs to add to the guide's")
    with tempfile.TemporaryDirectory(prefix="mam-night-") as scratch:
        run(scratch, parser.parse_args().more)
    print("The night went as it should.")
