"""Adapter states reach `run`'s output and its report, even if only the journal has them."""

from tests.harness import script

# A client in its own right, so that the states do not depend on what the hook finds here.
JOB = """
import os
from fr_agent.wire.v1 import ingest_pb2 as pb

spool = os.environ["FR_AGENT_SOCKET"] + ".spool"
for rank in (0, 1):
    bodies = [
        {"hello": pb.Hello(token=f"t{rank}", job="j", rank=rank, world_size=2)},
        {"adapters": {"adapters": [{"name": "a", "state": pb.ADAPTER_STATE_DEGRADED}]}},
        {"adapters": {"adapters": [{"name": "b", "state": pb.ADAPTER_STATE_FAILED}]}},
        {"goodbye": pb.Goodbye(exit_code=0)},
    ]
    with open(f"{spool}/t{rank}.new", "wb") as journal:
        for data in (pb.ReportRequest(**body).SerializeToString() for body in bodies):
            journal.write(len(data).to_bytes(4, "big") + data)
    os.rename(journal.name, f"{spool}/t{rank}.journal")
"""


def test_a_healthy_job_is_told_of_a_failed_adapter_once(lab):
    outcome = lab.run(script(JOB))
    assert (outcome.code, outcome.verdict) == (0, [])
    assert outcome.output.count("The hook's adapter") == 1
    assert "fr-agent: The hook's adapter b has failed on rank" in outcome.output
    assert outcome.report["adapters"] == [
        {"name": "b", "state": "failed", "reason": "", "misses": "", "ranks": [0, 1]}
    ]
