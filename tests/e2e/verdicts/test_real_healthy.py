"""Real Gloo jobs that are healthy or only slow, and what the agent may not do to them."""

import signal

import pytest

from tests.harness import forked, scenario, torchrun
from tests.support import wait_for


def test_healthy_patterns_raise_no_critical_finding_and_no_error(lab, python):
    outcome = lab.run(torchrun("looks_ill", python=python), stall=2.5, abort=False)
    assert [v for v in outcome.verdict if v[1] == "critical"] == []
    assert (outcome.code, outcome.report["errors"]) == (0, [])
    assert outcome.report["coverage"]["reporting"] == 3


def test_a_destroyed_groups_last_operation_is_no_wait(lab, python):
    server = lab.serve(stall=3)
    lab.ranks(scenario("outlives_its_groups", python), server.socket, world=3)

    def long_after():
        for snapshot, report in server.jobs():
            if [rank.status for rank in snapshot.ranks.values()] == ["ended", "ended", "running"]:
                return snapshot.ranks[2].still_seconds > 4 and (snapshot, report)

    snapshot, report = wait_for(long_after)
    assert [f for f in report["findings"] if f["severity"] == "critical"] == []
    assert snapshot.ranks[2].pending == []


@pytest.mark.alone  # it measures a rank's share of a core
def test_a_working_rank_only_warns_and_is_not_aborted(lab):
    outcome = lab.run(forked("works_alone", 2))
    assert outcome.code == 0
    assert set(map(str, outcome.verdict)) == {str(("missing_rank", "warning", [0]))}
    assert "is working: it uses" in outcome.finding["summary"]


@pytest.mark.alone  # it measures which rank is late
def test_lateness_is_followed_to_its_source(lab):
    run = lab.start_run(forked("lags_in_a_pair", 4), stall=30)
    wait_for(lambda: "WARNING straggler" in run.output)
    lab.touch("stop")
    outcome = lab.outcome(run)
    assert outcome.verdict == [("straggler", "warning", [3])]
    assert outcome.finding["evidence"]["figures"]["rank_seconds"] > 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_preemption_are_passed_on_and_are_no_crash(lab, stop):
    run = lab.start_run(torchrun("runs_until_stopped", 2), stall=30)
    lab.wait_for_files("running0", "running1")
    run.send_signal(stop)
    outcome = lab.outcome(run)
    assert outcome.verdict == []
    assert f"got signal: {stop.value}" in outcome.output


def test_two_default_torchrun_jobs_stay_apart(lab):
    server = lab.serve(stall=30)
    for _ in range(2):
        command = torchrun(
            "runs_until_stopped", 2, options=["--nnodes=1", "--local-addr=127.0.0.1"]
        )
        lab.start(command, {"FR_AGENT_SOCKET": str(server.socket)})

    def both_train():
        jobs = [snapshot for snapshot, _ in server.jobs()]
        return (
            jobs if sum(len(r.progress) == 2 for s in jobs for r in s.ranks.values()) == 4 else None
        )

    jobs = wait_for(both_train)
    assert [sorted(job.ranks) for job in jobs] == [[0, 1], [0, 1]]
    assert jobs[0].job != jobs[1].job
    assert server.findings() == []


def finish(lab, ranks):
    lab.touch("stop")
    results = [(rank.wait(60), rank.output) for rank in ranks]
    for name in ("stop", "running0", "running1"):
        (lab.path / name).unlink(missing_ok=True)
    return results


def test_results_output_and_exit_code_do_not_depend_on_the_daemon(lab):
    expected = finish(lab, lab.ranks(scenario("learns"), None))
    assert [code for code, _ in expected] == [7, 7]
    absent = lab.path / "nobody" / "agent.sock"
    assert finish(lab, lab.ranks(scenario("learns"), absent)) == expected
    assert len(list(absent.parent.glob("*.spool/*.journal"))) == 2  # as the exit code is a failure

    server = lab.serve(stall=30)
    ranks = lab.ranks(scenario("learns"), server.socket, env={"TORCH_FR_BUFFER_SIZE": "20000"})
    lab.wait_for_files("running0", "running1")
    server.process.kill()
    server.process.wait()
    server.start()

    def resent():
        seen = [rank for snapshot, _ in server.jobs() for rank in snapshot.ranks.values()]
        return [rank.whole for rank in seen if "gloo/0/0" in rank.progress] == [True, True]

    wait_for(resent)
    server.process.send_signal(signal.SIGSTOP)
    assert finish(lab, ranks) == expected
