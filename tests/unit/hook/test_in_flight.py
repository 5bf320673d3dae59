"""An exception in flight is held against a rank only if it may be why the rank stands still."""

import threading

import pytest

from fr_agent.hook.adapters.python.exceptions import _InFlight
from fr_agent.hook.core.source import Look
from fr_agent.wire.v1 import ingest_pb2 as pb

CLEANS_UP = "try:\n    raise KeyError\nfinally:\n    entered.set(), leave.wait()\n"
HANDLED, TRAPPED = pb.ERROR_SOURCE_HANDLED, pb.ERROR_SOURCE_TRAPPED


@pytest.mark.parametrize(("readable", "first"), [(True, TRAPPED), (False, HANDLED)])
def test_one_whose_handler_cannot_be_read_has_to_last(tmp_path, readable, first):
    path = tmp_path / "job.py"
    if readable:
        path.write_text(CLEANS_UP)
    names = {"entered": threading.Event(), "leave": threading.Event()}

    def job():
        with pytest.raises(KeyError):
            exec(compile(CLEANS_UP, path, "exec"), names)

    (thread := threading.Thread(target=job)).start()
    names["entered"].wait()
    source, looks = _InFlight(), [Look({}, still=True, blocked=False) for _ in range(2)]
    try:
        seen = [pb.Activity.FromString(source.examine(look)).in_flight for look in looks]
    finally:
        names["leave"].set(), thread.join()
    assert [[error.source for error in errors] for errors in seen] == [[first], [TRAPPED]]
    assert [look.is_fleeting for look in looks] == [True, False]
