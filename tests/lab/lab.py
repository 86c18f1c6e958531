"""Real agents with an empty environment, a new home, a dummy key and the mock model."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from mam_fsm import inside
from tests.lab.mock_model import MockModel
from tests.lab.releases import PINNED, program

AGENTS = tuple(PINNED)
KEY = "dummy-key-for-the-mock"

#: The arguments that docs/profiles.md gives for each agent, in a pane and as a command.
UNATTENDED = {
    "codex": ["--sandbox", "workspace-write", "--ask-for-approval", "never"],
    "claude": ["--permission-mode", "acceptEdits"],
    "opencode": [],
    "gemini": ["--approval-mode", "auto_edit"],
}
#: Claude Code can be held to writing its report and nothing else.
REPORT_ONLY = ["--permission-mode", "dontAsk", "--allowedTools=Edit(.mam-fsm-reports/**)"]
#: opencode has no modes, and runs commands unless it is told not to.
NO_COMMANDS = {"OPENCODE_PERMISSION": '{"bash":"deny","webfetch":"deny"}'}
HEADLESS = {
    "codex": ["exec", "--sandbox", "workspace-write", "-"],
    "claude": ["-p", "--permission-mode", "acceptEdits"],
    "opencode": ["run"],
    "gemini": ["--approval-mode", "auto_edit"],
}


class Lab:
    """A mock model and a git repository, `work`, for agents to run in. Use it in a `with`."""

    def __init__(self, folder, verdicts=()):
        if [name for _, name in socket.if_nameindex() if _is_up(name)] != ["lo"]:
            raise RuntimeError("real agents must not reach the network; use tests/lab/run")
        self.folder = Path(folder).resolve()
        self.work = self.folder / "demo"
        self.work.mkdir(parents=True)
        (self.work / "README.md").write_text("demo\n")
        subprocess.run(["git", "init", "-q", "-b", "main", self.work], check=True)
        self.mock = MockModel(self.folder / "mock.jsonl", verdicts)

    def __enter__(self):
        threading.Thread(target=self.mock.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.mock.shutdown()
        self.mock.server_close()

    def prompts(self):
        """Return the log's entry for each prompt that has reached the model."""
        return [entry for entry in self.mock.entries() if entry["kind"] == "prompt"]

    def tui(self, agent, **options):
        """Return the argv of an agent for a pane, in its unattended mode."""
        return self.argv(agent, *UNATTENDED[agent], **options)

    def headless(self, agent, **options):
        """Return the argv of an agent that reads one prompt from stdin."""
        return self.argv(agent, *HEADLESS[agent], **options)

    def on_path(self, *agents, **options):
        """Return a PATH on which these agents' names start them, wherever they are run."""
        folder = Path(tempfile.mkdtemp(dir=self.folder, prefix="bin-"))
        for agent in agents:
            (folder / agent).write_text(
                f'#!/bin/sh\nexec {shlex.join(self.program(agent, **options))} "$@"\n'
            )
            (folder / agent).chmod(0o755)
        return f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"

    def program(self, agent, **options):
        """Return the words that start an agent in the caller's folder."""
        return self.argv(agent, in_work=False, **options)

    def commit(self):
        for args in (
            ["config", "user.name", "Test"],
            ["config", "user.email", "test@example.invalid"],
            ["add", "."],
            ["commit", "-qm", "Start"],
        ):
            subprocess.run(["git", *args], cwd=self.work, check=True)

    def environment(self, agent, trusted=True):
        """Return all the variables of an agent, which name a new home and the mock model."""
        home = Path(tempfile.mkdtemp(dir=self.folder, prefix=f"{agent}-"))
        url = f"http://127.0.0.1:{self.mock.server_port}"
        return {
            "HOME": home,
            "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
            **_SET_UP[agent](home, self.work, url, trusted),
        }

    def argv(self, agent, *args, version=None, trusted=True, env=None, in_work=True):
        """Return the argv that runs an agent in `work`, with a home of its own."""
        variables = self.environment(agent, trusted)
        home = variables["HOME"]
        variables |= env or {}
        words = [f"{name}={value}" for name, value in variables.items() if value is not None]
        command = shlex.join([*words, str(program(agent, version or PINNED[agent]))])
        # Agents behave differently when they can tell that they are in tmux.
        terminal = '${TMUX:+"TMUX=$TMUX" "TMUX_PANE=$TMUX_PANE" TERM_PROGRAM=tmux}'
        # What the library itself sets for a turn is all that gets through.
        ours = " ".join(
            f'${{{name}:+"{name}=${name}"}}'
            for name in (*inside.ALL, "OPENCODE_PERMISSION", "OPENCODE_CONFIG_CONTENT")
        )
        script = home / "launch"
        script.write_text(
            f"cd {shlex.quote(str(self.work))}\n" * in_work
            + f'exec env -i "TERM=${{TERM:-xterm-256color}}" {terminal} {ours} {command} "$@"\n'
        )
        return ["sh", str(script), *args]


def _is_up(interface):
    # A new namespace may hold tunnel devices, which are down.
    link = subprocess.check_output(["ip", "-o", "link", "show", "up", "dev", interface])
    return bool(link.strip())


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def _codex(home, work, url, trusted):
    # Its daemon would outlive the pane. Its sandbox would leave empty folders in /tmp, and could
    # write all of a test's folders, which are under /tmp.
    config = f"""
        model = "mock"
        model_provider = "mock"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.daemon_auto_start = false
        sandbox_workspace_write.exclude_slash_tmp = true

        [model_providers.mock]
        name = "mock"
        base_url = "{url}/v1"
        env_key = "MOCK_KEY"
        wire_api = "responses"
    """
    if trusted:
        config += f'\n[projects.{json.dumps(str(work))}]\ntrust_level = "trusted"\n'
    _write(home / ".codex/config.toml", config)
    return {"MOCK_KEY": KEY}


def _claude(home, work, url, trusted):
    settings = {
        "hasCompletedOnboarding": True,
        "theme": "dark",
        "customApiKeyResponses": {"approved": [KEY[-20:]], "rejected": []},
        "projects": {str(work): {"hasTrustDialogAccepted": trusted}},
    }
    _write(home / ".claude.json", settings)
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def _opencode(home, work, url, trusted):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "models": {"mock": {}},
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
    }
    settings = {
        "model": "mock/mock",
        "autoupdate": False,
        "share": "disabled",
        "enabled_providers": ["mock"],
        "provider": {"mock": provider},
    }
    _write(home / ".config/opencode/opencode.json", settings)
    # Release 1.1 exits unless it finds a list of models, and drops a cache of another version.
    _write(home / ".cache/opencode/models.json", {})
    _write(home / ".cache/opencode/version", "18")
    features = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    # Each start unpacks a library of 5 MB, and leaves it behind.
    return {"TMPDIR": home, **{f"OPENCODE_DISABLE_{feature}": "1" for feature in features}}


def _gemini(home, work, url, trusted):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": True}},
        "model": {"name": "gemini-2.5-flash"},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }
    _write(home / ".gemini/settings.json", settings)
    if trusted:
        _write(home / ".gemini/trustedFolders.json", {str(work.parent): "TRUST_FOLDER"})
    return {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY, "TMPDIR": home}


_SET_UP = {"codex": _codex, "claude": _claude, "opencode": _opencode, "gemini": _gemini}
