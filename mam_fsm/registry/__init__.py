"""Jobs that outlive their processes: scopes, settling and waiting, on SQLite or PostgreSQL."""

from mam_fsm.registry.job import Clock, Entry, Job, JobAbandoned, JobFailed, Note, Transition
from mam_fsm.registry.limits import Limits
from mam_fsm.registry.registry import Registry, Scope

__all__ = [
    "Clock",
    "Entry",
    "Job",
    "JobAbandoned",
    "JobFailed",
    "Limits",
    "Note",
    "Registry",
    "Scope",
    "Transition",
]
