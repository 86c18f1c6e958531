"""mam-fsm against its peers and against the floor. `docs/evidence.md` has the results."""
