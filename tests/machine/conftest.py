import pytest

from mam_fsm.machine import verifier


@pytest.fixture(autouse=True)
def fresh_proofs():
    """Make each test run the verifier, whatever an earlier one has proved."""
    verifier.prove.cache_clear()
    verifier._routes.cache_clear()
