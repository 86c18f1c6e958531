"""Which of a test's cases are left to `make test-long`."""

import pytest


def long_after(count, cases):
    """Mark all but the first cases as long."""
    quick, long = [*cases][:count], [*cases][count:]
    return [*quick, *(pytest.param(case, marks=pytest.mark.long) for case in long)]
