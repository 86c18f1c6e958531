"""The proof that every run of a spec ends, and by when."""

from collections.abc import Hashable, Iterable
from functools import cached_property, lru_cache

import attrs

from mam_fsm.errors import SpecError
from mam_fsm.machine import bound, rules
from mam_fsm.machine.routes import Routes
from mam_fsm.machine.spec import Spec
from mam_fsm.machine.wording import abridged, quoted


@attrs.frozen
class Violation:
    """One broken rule, or one warning, first met at `state`. `cycle` is the events of one lap."""

    rule: str
    state: str
    message: str
    cycle: tuple[str, ...] | None
    _spec: Spec = attrs.field(repr=False)
    #: Every state that has this same cause.
    states: tuple[str, ...] = attrs.field(default=(), repr=False)

    # Found when asked for: the traces of a long chain's states add up to millions of events.
    @cached_property
    def trace(self) -> tuple[str, ...] | None:
        """The fewest events that `step` replays from the start to the state, if there are any."""
        return _routes(self._spec).to(self.state)

    def __str__(self) -> str:
        return self.message


@attrs.frozen
class Proof:
    """What `verify` found. It is true if the spec is safe.

    No run lasts longer than `worst_case` seconds. If that is `exact`, a run with the events in
    `worst_run` can take just that long. The laps of a `timed_cycle` are left out of those.
    """

    violations: tuple[Violation, ...]
    worst_case: float | None
    exact: bool
    worst_run: tuple[str, ...] | None
    #: What is safe, and may be a mistake.
    warnings: tuple[Violation, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the spec breaks no rule."""
        return not self.violations

    def __bool__(self) -> bool:
        return self.ok


def verify(spec: Spec) -> Proof:
    """Prove that every run of a spec ends, or say what to change so that it does."""
    if not isinstance(spec, Spec):
        raise SpecError(
            f"verify needs a Spec, not {quoted(spec)}; see Spec.from_dict and Spec.from_transitions"
        )
    return _prove(spec)


@lru_cache(maxsize=64)
def _prove(spec: Spec) -> Proof:
    # Programs count on 0.2's proofs, which name each state by itself.
    violations = _reported(spec, rules.violations(spec.table), by_cause=not spec.table.is_simple)
    warnings = _reported(spec, rules.warnings(spec.table), by_cause=True)
    if violations:
        return Proof(violations, None, False, None, warnings)
    if (longest := bound.longest_run(spec.table)) is None:
        return Proof((), bound.upper_bound(spec.table), False, None, warnings)
    return Proof((), longest[0], True, longest[1], warnings)


def is_safe(spec: Spec) -> bool:
    """Say what `verify(spec).ok` would, without the search for the longest run."""
    return next(rules.violations(spec.table), None) is None


@lru_cache(maxsize=1)
def _routes(spec: Spec) -> Routes:
    return Routes(spec.table, spec.start(), avoid=())


def _reported(
    spec: Spec, findings: Iterable[rules.Finding], *, by_cause: bool
) -> tuple[Violation, ...]:
    alike: dict[Hashable, list[rules.Finding]] = {}
    for found in findings:
        alike.setdefault((found.rule, found.cause) if by_cause else found, []).append(found)
    reported = []
    for first, *others in alike.values():
        states = tuple(found.state for found in (first, *others))
        words = first.words.replace(rules.STATES, quoted(first.state))
        if others:
            words += f" The same goes for {abridged([quoted(state) for state in states[1:]])}."
        message = f"spec {quoted(spec.name)} {words}"
        reported.append(Violation(first.rule, first.state, message, first.cycle, spec, states))
    return tuple(reported)
