import os
from concurrent.futures import ThreadPoolExecutor

from mam_fsm import locks
from tests.support import until


def test_lock_excludes_this_process_too_and_ends_when_closed_or_forgotten(tmp_path):
    path = tmp_path / "lock"
    assert not locks.is_locked(path)
    with locks.lock(path):
        assert locks.is_locked(path)
        assert locks.lock(path) is None
    assert locks.lock(path) is not None
    assert not locks.is_locked(path)


def test_waiter_gets_the_lock_and_one_that_gave_up_does_not_keep_it(tmp_path):
    path = tmp_path / "lock"
    with ThreadPoolExecutor() as pool:
        with locks.lock(path):
            assert locks.lock(path, 0.05) is None
            patient = pool.submit(locks.lock, path, 60)
        with patient.result():
            assert locks.is_locked(path)
    until(lambda: not locks.is_locked(path))


def test_a_child_forked_while_a_file_is_collected_closes_the_locks_and_nothing_else(tmp_path):
    collected = locks.UninheritedFile(os.devnull, os.O_RDONLY)
    with locks.lock(tmp_path / "lock") as held:
        collected.__del__()  # as far as another thread may be at the fork
        with (tmp_path / "users").open("w") as users:  # it gets the same number
            if (child := os.fork()) == 0:
                try:
                    os.fstat(users.fileno())
                    os._exit(held.fd >= 0)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
