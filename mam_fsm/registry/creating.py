"""Creating a job, and tying it to its parent, its dependencies and its origin."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import attrs
import orjson

from mam_fsm import inside
from mam_fsm.errors import AgentError, BadInput, JobExists, JobFinished, JobNotFound
from mam_fsm.machine import Spec, State, clocks
from mam_fsm.numbers import check_count
from mam_fsm.registry import changes, inputs, reuse, rows, rules, stored_specs, ties
from mam_fsm.registry.location import is_same
from mam_fsm.registry.rows import Row, clock_columns, read_memo
from mam_fsm.registry.schema import placeholders
from mam_fsm.registry.store import Tx

MAX_NEEDS = 10_000
#: Any reader of JSON holds a whole number up to this exactly.
MAX_PRIORITY = 10**15


@attrs.frozen
class NewJob:
    """A job that is ready to be stored. Make it before the transaction: proving a spec is slow."""

    spec: Spec
    id: str
    data: str
    parent: str | None = None
    needs: tuple[str, ...] = ()
    priority: int = 0
    #: The job that it is made from if it has no parent. One that does not exist is ignored.
    origin: str | None = None
    in_agents_turn: bool = False
    reserved: bool = False
    #: The job that it does again. It takes that job's place in its tree, and so shares its budgets.
    replaces: Row | None = None
    #: What its `Row.memo` starts with.
    memo: Mapping[str, object] = attrs.Factory(dict)

    @classmethod
    def of(
        cls,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
        parent: str | None = None,
        needs: Iterable[str] = (),
        priority: int = 0,
    ) -> "NewJob":
        needs = tuple(dict.fromkeys(inputs.check_ids(() if needs is None else needs)))
        if len(needs) > MAX_NEEDS:
            raise BadInput(f"a job can need {MAX_NEEDS:,} others at most, not {len(needs):,}")
        memo = {}
        if isinstance(data, Mapping) and "task" in data:  # a task means little in another project
            with suppress(FileNotFoundError):
                memo["made_in"] = inside.place(Path.cwd())
        return cls(
            stored_specs.admit(spec),
            inputs.new_id() if id is None else inputs.check_id(id),
            inputs.encode_data({} if data is None else data),
            None if parent is None else inputs.check_id(parent),
            needs,
            check_count("priority", priority, least=-MAX_PRIORITY, most=MAX_PRIORITY),
            memo=memo,
        )

    def made_here(self, location: str) -> "NewJob":
        """Give it as its origin the job that the calling code is inside of, in this registry."""
        found = inside.variables()
        if not (origin := found.get(inside.JOB_ID)):
            return self
        with suppress(BadInput):
            if is_same(found.get(inside.REGISTRY) or location, location):
                is_turn = bool(found.get(inside.ROLE))
                return attrs.evolve(self, origin=inputs.check_id(origin), in_agents_turn=is_turn)
        return self


def create(tx: Tx, new: NewJob, owner: str | None = None) -> Row:
    parent, needed, origin = _relatives(tx, new)
    start, now = new.spec.start(), tx.now
    owner = None if start.outcome else owner
    is_spawned = origin is not None and (new.in_agents_turn or origin.depth > 0)
    row = Row(
        seq=0,
        id=new.id,
        spec=stored_specs.save(tx, new.spec),
        state=start.state,
        edges_used="[]",
        outcome=start.outcome,
        version=0,
        created_at=now,
        entered_at=now,
        owner=owner,
        lease_until=tx.lease_until() if owner else None,
        reason=None,
        detail=None,
        data=new.data,
        parent=new.parent,
        needs=orjson.dumps(new.needs).decode() if needed else None,
        origin=origin and origin.id,
        root=origin and (origin.root or origin.seq),
        depth=origin.depth + 1 if origin and is_spawned else 0,
        unmet=sum(job.outcome is None for job in needed),
        reserved=int(new.reserved),
        memo=inputs.encode_data(new.memo) if new.memo else None,
        priority=new.priority,
        **clock_columns(clocks.on_entering(new.spec, start.state, now)),
    )
    if old := new.replaces:
        row = row._replace(root=old.root or old.seq, depth=old.depth, retry_of=old.id)
        row = row._replace(priority=old.priority)
        # What has passed for the earlier try does not vouch for this one.
        row = row._replace(condition=old.condition and '"its work has yet to be checked"')
    # Columns that keep their defaults are left out, which is most of them for most jobs.
    values = {
        name: value
        for name, value in zip(Row._fields[1:], row[1:], strict=True)
        if value != Row._field_defaults.get(name)
    }
    sql = f"INSERT INTO jobs ({', '.join(values)}) VALUES {placeholders(list(values))}"
    sql += " ON CONFLICT (id) DO NOTHING RETURNING seq"
    if not (stored := tx.query(sql, list(values.values()))):
        raise JobExists(f"job {new.id} exists already; choose another id, or own that job")
    return _link(tx, row._replace(seq=stored[0][0]), parent, needed, origin, new.replaces)


def _relatives(tx: Tx, new: NewJob) -> tuple[Row | None, list[Row], Row | None]:
    """Lock and check a new job's parent, the jobs that it needs, and its origin."""
    origin_id = new.parent or new.origin
    seqs = {}
    for id in {*new.needs, *filter(None, [origin_id])}:
        try:
            seqs[id] = rows.load(tx, id).seq
        except JobNotFound:
            if id == new.parent or id in new.needs:
                role = "be its parent" if id == new.parent else "be needed"
                raise JobNotFound(f"job {new.id}: no job has the id {id}, to {role}") from None
    found = {id: changes.settled(tx, id) for id in sorted(seqs, key=seqs.__getitem__)}
    parent, origin = found.get(new.parent or ""), found.get(origin_id or "")
    needed = [found[id] for id in new.needs]
    if parent:
        rules.check_live(parent, "take a child")
    if origin and origin.closed:
        raise JobFinished(f"job {origin.id}: cannot make a job from it; its tree was cancelled")
    for job in needed:
        if job.outcome == "success" and job.retried_as:
            latest = latest_try(tx, job)
            way_out = (
                "its retry was pruned" if latest.retried_as else f"need its retry, {latest.id}"
            )
            raise BadInput(f"job {new.id} cannot need {job.id}, which was sent back; {way_out}")
    if parent and needed:
        doomed = ties.waiting_for(tx, ties.ancestors(tx, parent.seq))
        if stuck := [job.id for job in needed if job.seq in doomed]:
            raise BadInput(
                f"job {new.id} cannot need {stuck[0]}: that would be waiting for its own parent, "
                "or one above it, whose end cancels it"
            )
    return parent, needed, origin


def _link(
    tx: Tx, row: Row, parent: Row | None, needed: list[Row], origin: Row | None, retried: Row | None
) -> Row:
    links = [("parent", parent), ("origin", origin), ("retry", retried)]
    links += [("needs", job) for job in needed]
    for kind, source in links:
        if source is not None:
            sql = "INSERT INTO links (source, kind, job) VALUES (?, ?, ?)"
            tx.execute(sql, (source.seq, kind, row.seq))
            if kind != "origin" and source.outcome is None:
                rows.update(tx, source, source._replace(has_dependents=1))
    failed = [job for job in needed if job.outcome not in (None, "success")]
    if failed and row.outcome is None:
        return changes.send(tx, row, changes.dependency_failed(failed[0]))
    return row


def create_if_absent(tx: Tx, owner: str, new: NewJob, is_owned: bool) -> Row | None:
    """Create the job, or return None if it is stored already."""
    return None if existing(tx, new) else create(tx, new, owner if is_owned else None)


def create_child(tx: Tx, owner: str, new: NewJob, held: tuple[str, int], is_owned: bool) -> Row:
    """Create a child of its parent's visit, if the parent still has this owner and version."""
    parent = changes.settled(tx, new.parent or "")
    rules.check_held(parent, "take a child", *held)
    state = stored_specs.load(tx, parent).state(parent.state)
    if parent.visit_children >= (state.most or 0):
        raise AgentError("over_budget", too_many_children(state))
    counted = parent._replace(visit_children=parent.visit_children + 1)
    rows.update(tx, parent, reuse.resumable_here_alone(counted))
    new = attrs.evolve(new, memo={**new.memo, "parents_visit": parent.visit_version})
    child = create(tx, new, owner if is_owned else None)
    tx.execute(
        "INSERT INTO links (source, kind, job) VALUES (?, 'each', ?)", (parent.seq, child.seq)
    )
    return child


def parents_visit(row: Row) -> int | None:
    """Return the `visit_version` of the parent whose `each` made this job. None for other jobs."""
    return read_memo(row).get("parents_visit")


def too_many_children(state: State) -> str:
    return f'a visit to "{state.name}" may run {state.most} children at most (most={state.most})'


def adopt(tx: Tx, new: NewJob, owner: str) -> Row:
    """Own the job with this id if it is waiting to start, and create it if there is none."""
    if (row := existing(tx, new)) is None:
        return create(tx, new, owner)
    if row.owner is None and (row.outcome or row.state != stored_specs.load(tx, row).initial):
        raise is_another(row, f"is {row.state}")
    return changes.own(tx, row, owner)


def existing(tx: Tx, new: NewJob) -> Row | None:
    """Lock and settle the job that has this one's id. If there is none, nobody else will make one.

    A stored job that lacks one of this one's ties is another job, and is refused.
    """
    tx.lock(f"job {new.id}")
    try:
        row = changes.settled(tx, new.id)
    except JobNotFound:
        return None
    if new.parent not in (None, row.parent):
        raise is_another(row, f"is no child of {new.parent}")
    if lacking := set(new.needs).difference(orjson.loads(row.needs or "[]")):
        raise is_another(row, f"does not need {min(lacking)}")
    return row


def is_another(row: Row, difference: str) -> JobExists:
    return JobExists(f"job {row.id} exists already, and {difference}; choose another id")


def earlier_tries(tx: Tx, row: Row) -> list[Row]:
    """Return the job that this one retries, the job that that one retries, and so on."""
    found = [row]
    for later in found:
        found += rows.sources(tx, later, "retry")
    return found[1:]


def latest_try(tx: Tx, row: Row) -> Row:
    """Return the last stored try at this job. If that has been retried, its retry was pruned."""
    while later := rows.linked_to(tx, row.seq, "retry"):
        row = later[0]
    return row


def all_needed(tx: Tx, row: Row) -> dict[str, Row | None]:
    """Return the jobs that a job needs, directly or not, by id. A pruned one is None.

    The search stops at a job with a condition, whose owner has seen to what that job needs.
    """
    found: dict[str, Row | None] = {}
    queue = [row]
    for later in queue:
        linked = {job.id: job for job in rows.sources(tx, later, "needs")}
        for id in orjson.loads(later.needs or "[]"):
            if id not in found:
                found[id] = job = linked.get(id)
                queue += [job] if job and not job.condition else []
    return found
