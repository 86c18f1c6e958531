import codecs

import orjson
import pytest

from mam_fsm import Registry, diagram
from mam_fsm.specs import BUILT_IN
from tests.machine.samples import DEPLOY, chain, machine
from tests.support import cli

TOML = """\
name = "deploy"
initial = "queued"
states = [
    { name = "queued", deadline = 60 },
    { name = "rolling", deadline = 600 },
    { name = "live", outcome = "success" },
    { name = "failed", outcome = "failure" },
]
edges = [
    { src = "queued", event = "start", dst = "rolling" },
    { src = "rolling", event = "retry", dst = "rolling", limit = 2, otherwise = "failed" },
    { src = "rolling", event = "healthy", dst = "live" },
    { src = "*", event = "timeout", dst = "failed" },
    { src = "*", event = "fail", dst = "failed" },
]
"""
JSON = orjson.dumps(DEPLOY.to_dict(), option=orjson.OPT_INDENT_2).decode()
SAFE = """\
deploy is safe: every run ends within 31m (1,860 s).
Its turns are not counted, since no state has `turns`.
It has no `requires`, so no check is proved.
Longest run: start, retry, retry, timeout
"""
LOOP = machine({"a": 1, "b": 1}, ("a", "go", "b"), ("b", "spin", "b"), ("b", "go", "done"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def saved(folder, spec):
    (folder / "spec.json").write_bytes(orjson.dumps(spec.to_dict()))
    return "spec.json"


def test_verify_gives_a_built_in_machine_s_proof_as_json():
    done = cli("verify", "lifecycle", "--json")
    lap = ["delivered", "review"]
    assert done.returncode == 0
    assert orjson.loads(done.stdout) == {
        "name": "lifecycle",
        "ok": True,
        "worst_case": 16680,
        "worst_turns": None,
        "requires": [],
        "exact": True,
        "worst_run": ["inject", *lap, "revise", *lap, "revise", *lap, "timeout"],
        "violations": [],
        "warnings": [],
    }


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", JSON), ("a:b.TOML", TOML)], ids=["json", "toml"]
)
def test_a_file_with_a_bom_and_crlf_reads_like_the_clean_one(folder, name, text):
    (folder / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    done = cli("verify", name)
    assert (done.returncode, done.stdout, done.stderr) == (0, SAFE, "")


def test_an_unsafe_spec_exits_1_and_says_what_to_change(folder):
    done = cli("verify", saved(folder, LOOP))
    message = (
        'spec "test" can loop forever: b -spin-> b. '
        'Give "spin" a limit, with an "otherwise" outside the loop.'
    )
    assert (done.returncode, done.stdout) == (
        1,
        f"test is not safe: 1 violation.\n\nunbounded_cycle: {message}\n  To get there: go\n",
    )
    done = cli("verify", "spec.json", "--json")
    assert done.returncode == 1
    assert orjson.loads(done.stdout)["violations"] == [
        {
            "rule": "unbounded_cycle",
            "state": "b",
            "states": ["b"],
            "message": message,
            "trace": ["go"],
            "cycle": ["spin"],
        }
    ]


def test_a_long_list_of_violations_is_cut_and_names_stay_text(folder):
    done = cli("verify", saved(folder, machine({f"\x1b[{n}m": None for n in range(59)})))
    assert "\x1b" not in done.stdout
    assert done.stdout.endswith("… and 11 more; --json lists them all.\n")


def test_an_upper_bound_is_called_one(folder):
    spec = machine({"a": 1}, ("a", "x", "a", 400, "done"), ("a", "y", "a", 400, "done"))
    done = cli("verify", saved(folder, spec))
    assert done.returncode == 0
    assert "within 13m 21s (801 s).\n" in done.stdout
    assert "Each figure is an upper bound" in done.stdout


@pytest.mark.parametrize("name", ["mine:SPEC", "mine:build", "mine.py:SPEC"])
def test_a_module_in_the_working_folder_can_hold_the_spec(folder, name):
    code = (
        f"from mam_fsm import Spec\nSPEC = Spec.from_dict({JSON})\nbuild = lambda: SPEC\nprint(1)"
    )
    (folder / "mine.py").write_text(code)
    done = cli("verify", name)
    assert (done.returncode, done.stdout) == (0, SAFE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lifecylce", 'no file or built-in spec; did you mean "lifecycle"?'),
        ("gone.toml", "cannot read gone.toml: No such file"),
        (
            "typo.toml",
            'typo.toml: states[0] has an unknown key "dedline"; did you mean "deadline"?',
        ),
        ("gone:SPEC", "cannot load gone:SPEC: ModuleNotFoundError"),
        ("quits:SPEC", "cannot load quits:SPEC: SystemExit"),
        ("os:sep", "os:sep is a str; name a Spec"),
    ],
)
def test_a_spec_that_cannot_be_read_exits_2_with_the_cause(folder, source, message):
    (folder / "typo.toml").write_text(TOML.replace("deadline", "dedline"))
    (folder / "quits.py").write_text("raise SystemExit(0)")
    done = cli("verify", source)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_diagram_prints_mermaid_unless_told_otherwise(folder):
    assert cli("diagram", "gates").stdout == diagram(BUILT_IN["gates"])
    spec = chain(["완료"])
    assert cli("diagram", saved(folder, spec), "--format", "SVG").stdout == diagram(spec, "svg")


def test_diagram_marks_a_job_s_path_on_the_spec_stored_with_it(folder):
    with Registry(folder / ".mam-fsm") as reg:
        reg.create(spec=DEPLOY, id="j")
        for event in ("start", "retry"):
            reg.send("j", event)
        reg.cancel("j")
    assert cli("diagram", "--job", "j").stdout == diagram(DEPLOY, path=["start", "retry", "fail"])
    done = cli("diagram", "lifecycle", "--job", "j")
    assert done.returncode == 2
    assert 'job j runs "deploy", not lifecycle' in done.stderr


def test_diagram_needs_something_to_draw():
    done = cli("diagram")
    assert done.returncode == 2
    assert "Give a SPEC, or --job ID." in done.stderr


def test_a_specs_module_runs_and_ends_as_in_any_python_program(tmp_path):
    code = "import gc; from mam_fsm import job_lifecycle; SPEC = job_lifecycle()\n"
    code += "file = open('out', 'w'); file.write(f'collects: {gc.isenabled()}')\ndef f(): pass\n"
    (tmp_path / "mine.py").write_text(code)
    assert cli("verify", "mine:SPEC", cwd=tmp_path).returncode == 0
    assert (tmp_path / "out").read_text() == "collects: True"
