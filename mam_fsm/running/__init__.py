"""Running a table: a handler for each state, and agents' turns inside their visits."""
