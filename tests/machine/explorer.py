"""A second opinion, by brute force on a spec's plain data. It imports none of the library."""

import math
from collections import deque
from functools import cache

#: In a run's events, a death of its owner that the spec's `takeovers` covers.
TAKEOVER = "(takeover)"


class Explorer:
    """A position here is a state and a sorted tuple with one entry for each use of a limit."""

    def __init__(self, data):
        self.states = {state["name"]: state for state in data["states"]}
        self.groups = {group["name"]: group for group in data.get("groups", ())}
        self.deadline = data.get("deadline")
        self.takeovers = data.get("takeovers", 0)
        self.requires = data.get("requires", [])
        self.live = [name for name, state in self.states.items() if "outcome" not in state]
        self.start = (data["initial"], ())
        self.edges = {name: {} for name in self.states}
        self.pers = {}
        # The searches ask these again and again, and the answers never change.
        self.around, self.moves, self.runs = cache(self.around), cache(self.moves), cache(self.runs)
        for name in self.live:
            for src in ("*", *self.around(name), name):
                self.edges[name] |= {e["event"]: e for e in data["edges"] if e["src"] == src}
            self.pers |= {count_of(name, e): e.get("per") for e in self.edges[name].values()}

    def around(self, name):
        """The groups that hold a state or a group, outermost first."""
        holders = [group for group in self.groups if name in self.groups[group]["states"]]
        return [*self.around(holders[0]), holders[0]] if holders else []

    def clocks_over(self, state):
        """The job's clock and those of groups, by name."""
        clocks = {"*": self.deadline} | {
            g: self.groups[g].get("deadline") for g in self.around(state)
        }
        return {name: seconds for name, seconds in clocks.items() if seconds and state in self.live}

    def moves(self, at):
        state, spent = at
        moves = {}
        for event, edge in self.edges[state].items():
            dst, after = edge["dst"], spent
            if "limit" in edge and spent.count(count_of(state, edge)) < edge["limit"]:
                after = sorted([*spent, count_of(state, edge)])
            elif "limit" in edge:
                dst = edge["otherwise"]
            moves[event] = dst, tuple(c for c in after if self.pers[c] in (None, *self.around(dst)))
        return moves

    def longest_timed_run(self):
        """Try every whole number of seconds in every state. Return the waits and events."""
        start = (self.start, tuple(self.clocks_over(self.start[0]).items()))
        best, queue = {start: (0, ())}, deque([start])
        while queue:
            at, left = node = queue.popleft()
            elapsed, run = best[node]
            own = self.states[at[0]].get("deadline", math.inf if at[0] in self.live else 0)
            for wait in range(min([own, *dict(left).values()]) + 1):
                for event, after in self.moves(at).items():
                    clocks = self.clocks_over(after[0])
                    clocks |= {name: rest - wait for name, rest in left if name in clocks}
                    later = (after, tuple(clocks.items()))
                    if later not in best or best[later][0] < elapsed + wait:
                        best[later] = (elapsed + wait, (*run, (wait, event)))
                        queue.append(later)
        return max(found for ((state, _), _), found in best.items() if state not in self.live)

    def runs(self, origin, avoid=()):
        """Map every position that can be reached to the events of a shortest run to it."""
        runs, frontier = {origin: ()}, [origin]
        for at in frontier:
            for event, after in self.moves(at).items():
                if after not in runs and event not in avoid:
                    runs[after] = (*runs[at], event)
                    frontier.append(after)
        return runs

    def distances(self, origin, avoid=()):
        runs = self.runs(origin, avoid)
        return {state: len(runs[state, spent]) for state, spent in reversed(runs)}

    def can_loop_forever(self):
        endless = set(self.runs(self.start))
        while ending := {at for at in endless if endless.isdisjoint(self.moves(at).values())}:
            endless -= ending
        return bool(endless)

    def can_outlast_every_clock(self):
        """Say whether a run can go round for ever, leaving each clock now and then."""
        reach = {at: self.runs(at) for at in self.runs(self.start)}
        for at in reach:
            lap = [
                p
                for p in reach[at]
                if at in reach[p] and (p != at or at in self.moves(at).values())
            ]
            if lap and not set.intersection(*(set(self.clocks_over(p[0])) for p in (at, *lap))):
                return True
        return False

    def longest(self):
        @cache
        def from_here(at):
            later = max(map(from_here, self.moves(at).values()), default=0)
            return self.states[at[0]].get("deadline", 0) + later

        return from_here(self.start)

    def turns(self, state):
        return self.states[state].get("turns", 0)

    def can_pay_forever(self):
        paying = [at for at in self.runs(self.start) if self.turns(at[0])]
        return any(at in self.runs(after) for at in paying for after in self.moves(at).values())

    def dearest_run(self):
        """Try a takeover at every place. Return the most turns, and the events that start them."""
        start = (self.start, self.takeovers)
        best, queue = {start: (self.turns(self.start[0]), ())}, deque([start])
        while queue:
            at, deaths_left = node = queue.popleft()
            paid, run = best[node]
            onward = {event: (after, deaths_left) for event, after in self.moves(at).items()}
            if deaths_left and onward and "owner_lost" not in onward:
                onward[TAKEOVER] = (at, deaths_left - 1)
            for event, later in onward.items():
                total = paid + self.turns(later[0][0])
                if later not in best or best[later][0] < total:
                    best[later] = (total, (*run, event))
                    queue.append(later)
        return max(found for ((state, _), _), found in best.items() if state not in self.live)

    def enters(self, place, src, dst):
        if place in self.groups:
            return place in self.around(dst) and place not in self.around(src)
        return dst == place

    def meets(self, require, steps):
        """Read a run's (src, event, dst) from its end, back to where it last entered `since`."""
        for src, event, dst in reversed(steps):
            if self.enters(require.get("since"), src, dst):
                return False
            if event == require["event"]:
                return True
        return False

    def steps(self, events):
        at, steps = self.start, []
        for event in events:
            before, at = at, self.moves(at)[event]
            steps.append((before[0], event, at[0]))
        return steps

    def skips(self, require, *, any_branch=False):
        """Map each success that a run reaches unchecked to the fewest steps that do it."""

        def onward(at):
            if not any_branch:
                return self.moves(at).items()
            edges = self.edges[at[0]].items()
            return [(event, (dst, ())) for event, edge in edges for dst in both_branches(edge)]

        found, seen, frontier = {}, set(), [(self.start, [])]
        for at, steps in frontier:
            if (node := (at, self.meets(require, steps))) not in seen:
                seen.add(node)
                if self.states[at[0]].get("outcome") == "success" and not node[1]:
                    found.setdefault(at[0], len(steps))
                frontier += [(to, [*steps, (at[0], event, to[0])]) for event, to in onward(at)]
        return found

    def closure(self, branches):
        """Every (state, later state) that a chain of these branches of edges joins."""
        pairs = {
            (state, dst)
            for state, edges in self.edges.items()
            for edge in edges.values()
            for dst in branches(edge)
        }
        while more := {(a, d) for a, b in pairs for c, d in pairs if b == c} - pairs:
            pairs |= more
        return pairs

    def on_free_cycles(self):
        return {a for a, b in self.closure(lambda e: [e.get("otherwise", e["dst"])]) if a == b}

    def broken_rules(self):
        """Every (rule, state) but the cycles, straight from the wording of the rules."""
        broken = set()
        for state in self.live:
            edges = self.edges[state]
            own = self.states[state].keys() & {"deadline", "heartbeat", "backoff"}
            is_bounded = "deadline" in own or self.clocks_over(state)
            if not is_bounded or (own and "timeout" not in edges):
                broken.add(("no_deadline", state))
            silences = {"timeout", "owner_lost", "fault"}
            for group in self.clocks_over(state).keys() - {"*"}:
                if (event := self.groups[group].get("event", "fail")) != "fail":
                    silences.add(event)
                    dsts = both_branches(edges.get(event, {}))
                    if not dsts or any(group in self.around(dst) for dst in dsts):
                        broken.add(("no_group_exit", state))
            stops = self.outcomes(state, "fail") | self.outcomes(state, "cancel")
            if "fail" not in edges or stops - {"failure", "cancelled"}:
                broken.add(("no_failure_exit", state))
            if any("success" in self.outcomes(state, event) for event in silences):
                broken.add(("silent_success", state))
        initial = self.start[0]
        reached = {initial} | {b for a, b in self.closure(both_branches) if a == initial}
        broken |= {("unreachable", state) for state in self.states if state not in reached}
        if "success" not in [self.states[state].get("outcome") for state in reached]:
            broken.add(("no_success", initial))
        for require in self.requires:
            broken |= {("skipped_check", state) for state in self.skips(require, any_branch=True)}
        return broken

    def outcomes(self, state, event):
        edge = self.edges[state].get(event, {})
        return {self.states[dst].get("outcome") for dst in both_branches(edge)}


def both_branches(edge):
    return [edge[key] for key in ("dst", "otherwise") if key in edge]


def count_of(state, edge):
    return ("*", edge["budget"]) if "budget" in edge else (state, edge["event"])
