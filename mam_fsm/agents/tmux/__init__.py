"""Agents that live in tmux panes.

`tmux_agent` is the agent. It gets a prompt in with `injection`, which sends what `pastes` composes,
and waits for the report with `collecting`. Those look at the pane through `watching`, which asks
tmux with `pane` and the kernel with `terminal`. `sessions` starts and ends programs, `reservations`
keeps other jobs away, and `orphans` finds a turn whose owner has died.
"""

from mam_fsm.agents.tmux.tmux_agent import TmuxAgent

__all__ = ["TmuxAgent"]
