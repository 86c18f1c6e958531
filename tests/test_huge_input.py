"""What is far past a limit is refused or cut before it can exhaust memory."""

import pytest

from tests.support import python

CODE = """
    import dataclasses, enum, resource, sys
    from mam_fsm import BadInput, Governor, Registry
    from mam_fsm.registry import log

    reg = Registry(sys.argv[1])
    text, doubled, circle = "x" * 300_000_000, [0], []
    for _ in range(100):
        doubled = [doubled, doubled]
    circle += [circle, circle]
    member = enum.Enum("Huge", {"text": text}).text
    record = dataclasses.make_dataclass("Record", ["text"])(text)
    huge = [text, {text: 1}, [0] * 10_000_000, ["x" * 1000] * 1_000_000, doubled, circle]
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

    def refuses(call):
        try:
            call()
        except BadInput as error:
            return "too large" in str(error)

    id = reg.create().id
    for value in [*huge, member, record]:
        data = {"log": value}
        assert refuses(lambda: reg.create(data=data))
        assert refuses(lambda: reg.send(id, "start", data=data))
        assert refuses(lambda: reg.core.change(id, lambda *at: log.add(*at, "saved", "", data)))
        result = {"task_id": "t", "head_sha": "a", "terminal_state": "failed"}
        for candidate in (result | data, result | {"task_id": value}):
            assert "too large" in Governor(reg).evaluate(candidate).detail
    for value in huge:
        job = reg.cancel(reg.create().id, reason=value, detail=value)
        assert job.state == "cancelled" and "unreadable" not in job.detail
    print(reg.cancel(id, detail=text).detail.strip("x\\n"))
"""


@pytest.mark.slow
def test_huge_data_is_refused_and_huge_text_is_cut_under_a_cap_on_memory(tmp_path):
    with python(CODE, tmp_path / "jobs") as process:
        assert process.communicate(timeout=120)[0] == "[… cut from 300,000,000 bytes …]\n"
