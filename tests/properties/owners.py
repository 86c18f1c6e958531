"""Losing an owner without a process to kill."""


def die(scope):
    """Stop an owner's sign of life and record nothing, as the death of its process does."""
    if (owner := scope.ownership.sign_of_life) is not None:
        owner.drop()
        # A lease runs out on the database's own clock, which cannot be moved.
        sql = "UPDATE jobs SET lease_until = 0 WHERE owner = ? AND lease_until IS NOT NULL"
        scope.ownership.core.store.write(lambda tx: tx.execute(sql, (owner.token,)))
