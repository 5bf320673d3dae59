"""An adapter that does not work is shown once, with its ranks, wherever people look."""

import logging

import pytest
from msgspec.structs import replace

from fr_agent.cluster.answer import Answer
from fr_agent.cluster.merge import merge
from fr_agent.cluster.verdicts import pack_report, unpack_report
from fr_agent.context import Context
from fr_agent.daemon.dispatch import Dispatcher
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.errors import ProtocolError
from fr_agent.export import terminal
from fr_agent.export.console import Console
from fr_agent.export.html import render_incident
from fr_agent.export.metrics import Metrics
from fr_agent.export.metrics.jobs import MAX_ADAPTERS
from fr_agent.export.output import Event
from fr_agent.health import Health
from fr_agent.model import Adapter, Incident, JobState, Snapshot
from fr_agent.server.intake import Intake
from fr_agent.sources import incident_file
from fr_agent.store import incidents
from fr_agent.store.format import FORMAT
from fr_agent.store.observed import Deferred
from fr_agent.store.registry import Registry
from fr_agent.wire import requests
from fr_agent.wire.packing import pack, unpack
from fr_agent.wire.v1 import ingest_pb2 as pb
from tests.scrapes import finding, samples, values

FAILED = {"name": "sites", "state": "ADAPTER_STATE_FAILED", "reason": "renamed", "misses": "lines"}
DEGRADED = {"name": "ring", "state": "ADAPTER_STATE_DEGRADED", "reason": "slow"}
OFF = {"name": "probe", "state": "ADAPTER_STATE_OFF", "misses": "kernels"}
UNUSED = {"name": "jax", "state": "ADAPTER_STATE_OFF", "reason": "not imported"}
ACTIVE = {"name": "groups", "state": "ADAPTER_STATE_ACTIVE", "misses": "everything"}
NOTE = "The hook's adapter sites has failed on ranks 0-1: renamed. Not seen: lines."
OFF_NOTE = "The hook's adapter probe is off on ranks 0-1. Not seen: kernels."


class Node:
    def __init__(self, ranks=(0, 1), world=2):
        self._jobs, self._processes = Registry(0.0), {}
        self._intake = Intake(self._jobs, Health(), 1, lambda owner, records: None)
        for rank in ranks:
            self._send(rank, hello=pb.Hello(token=f"t{rank}", job="j", rank=rank, world_size=world))

    def _send(self, rank, **body):
        message = requests.report(pb.ReportRequest(**body), 1.0)
        self._processes[rank] = self._intake.take(self._processes.get(rank), message, True, 1.0)

    def tell(self, *adapters, only=None):
        for rank in only or self._processes:
            self._send(rank, adapters=pb.Adapters(adapters=adapters))
        return self

    def state(self, now=1.0):
        return diagnosed(self._jobs.attempts[0].snapshot(now, 10))


def diagnosed(snapshot):
    return JobState(snapshot, diagnose(snapshot, snapshot.taken_at, Thresholds()).report)


def incident(state):
    parts = {"report": state.report, "snapshot": state.snapshot}
    return Incident(format=FORMAT, id="i", saved_at=1, stall_after=10, **parts)


def test_the_newest_list_counts_and_one_of_working_adapters_shows_nowhere(capsys):
    node = Node().tell(FAILED, DEGRADED).tell(ACTIVE, UNUSED)
    state, console, metrics = node.state(), Console(Context(command="run")), Metrics(Context())
    console.publish([state])
    console.close()
    metrics.publish([state])
    assert (state.report.adapters, capsys.readouterr().err) == ([], "")
    assert values(metrics, "adapter_broken_ranks") == []


def test_the_terminal_the_page_and_a_replay_note_those_that_miss_something(tmp_path):
    state = Node().tell(ACTIVE, UNUSED, OFF, DEGRADED, FAILED).state()
    assert [each.name for each in state.report.adapters] == ["sites", "ring", "probe"]
    assert state.report.findings == []
    path = incidents.Incidents(tmp_path).save(incident(state))
    for saved in incidents.load(path), incident_file.read([path]):
        assert terminal.whole(saved.report).splitlines()[-3:] == ["No finding.", NOTE, OFF_NOTE]
        page = render_incident(saved)
        assert page.count("s adapter ") == 2
        assert NOTE.partition("adapter")[2] in page


def test_run_prints_a_broken_adapter_once_for_all_ranks_in_a_healthy_job(capsys):
    node, console = Node(), Console(Context(command="run"))
    console.publish([node.tell(FAILED, OFF, only=[1]).state()])
    for now in (2, 3, 60):
        console.publish([node.tell(FAILED, OFF).state(now)])
    assert capsys.readouterr().err == f"fr-agent: {NOTE}\n"
    # One that was turned off is worth a line only beside a verdict.
    console.handle(Event("opened", finding("missing_rank"), node.state()))
    console.close()
    assert [line for line in capsys.readouterr().err.splitlines() if "adapter" in line] == [
        OFF_NOTE
    ]


@pytest.mark.parametrize("ends", [False, True])
def test_one_ranks_broken_adapter_is_logged_after_a_wait_or_at_the_end(caplog, ends):
    node, console = Node().tell(DEGRADED, only=[1]), Console(Context(command="serve"))
    for now in (1, 2) if ends else (1, 10, 20):
        console.publish([node.state(now)])
    assert len(caplog.records) == (not ends)
    console.close()
    assert [(record.levelno, record.message) for record in caplog.records] == [
        (logging.WARNING, "Job j: The hook's adapter ring is degraded on rank 1: slow.")
    ]


def test_nodes_are_joined_and_each_ranks_own_reason_does_not_make_an_entry():
    answers = []
    for first in range(0, 64, 2):
        node = Node((first, first + 1), world=64)
        for rank in (first, first + 1):
            node.tell(FAILED | {"reason": f"pid {rank}"}, DEGRADED, only=[rank])
        answers.append(Answer(f"n{first}", "", [unpack(pack(node.state().snapshot), Snapshot)]))
    (job,) = merge(answers, 1.0).values()
    assert unpack_report(pack_report(diagnosed(job.snapshot).report)).adapters == [
        *(Adapter("sites", "failed", f"pid {rank}", "lines", [rank]) for rank in range(3)),
        Adapter("sites", "failed", "other reasons", "lines", list(range(3, 64))),
        Adapter("ring", "degraded", "slow", "", list(range(64))),
    ]


def test_a_node_adds_its_own_to_what_its_leader_knows():
    state, dispatcher = Node(world=4).tell(FAILED, DEGRADED).state(), Dispatcher(Context(), [])
    everywhere = Adapter("sites", "failed", "renamed", "lines", [0, 1, 2, 3])
    told = replace(state.report, adapters=[everywhere])
    dispatcher.take("j", Deferred(state.snapshot, told, is_news=True, leads=False))
    own = Adapter("ring", "degraded", "slow", "", [0, 1])
    assert dispatcher.state("j").report.adapters == [everywhere, own]


def test_the_metric_has_bounded_labels_and_keeps_failures_first():
    many = [DEGRADED | {"name": f"a{number}"} for number in range(100)]
    node, metrics = Node().tell(*many, OFF, FAILED), Metrics(Context())
    metrics.publish([node.tell(FAILED | {"reason": "another"}, only=[1]).state()])
    assert values(metrics, "adapter_broken_ranks", state="failed", adapter="sites") == [2]
    series = [each for each in samples(metrics) if "adapter" in each.labels]
    assert len(series) == MAX_ADAPTERS
    assert {tuple(sorted(each.labels)) for each in series} == {("adapter", "state", "training_job")}


def test_a_ranks_text_stays_text(capsys):
    text = "<script>\x1b[2J\nfr-agent: CRITICAL"
    state = Node().tell(FAILED | {"name": text, "reason": text * 1000, "misses": text}).state()
    Console(Context(command="run")).publish([state])
    printed = capsys.readouterr().err
    assert (printed.count("\n"), "\x1b" in printed, len(printed) < 1000) == (1, False, True)
    page = render_incident(incident(state))
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_too_many_adapters_are_refused():
    with pytest.raises(ProtocolError, match="at most 128 adapters"):
        Node().tell(*[ACTIVE] * 129)
