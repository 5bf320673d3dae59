"""Webhooks, programs and Alertmanager: one failure is told once, and its text stays text."""

import json
import logging
import threading
import time
import urllib.request
from contextlib import contextmanager
from datetime import datetime

import pytest

from fr_agent.config import Settings, given
from fr_agent.context import Context
from fr_agent.daemon.dispatch import Deferred, Dispatcher, Observed
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.errors import ConfigError
from fr_agent.export.notify import post
from fr_agent.export.notify.alertmanager import alertmanager
from fr_agent.export.notify.program import program
from fr_agent.export.notify.webhook import Webhook
from fr_agent.model import Exit
from tests.builders import NOW, World, error, stack
from tests.events import gpu_fault
from tests.harness import scenario, torchrun
from tests.servers.alertmanager import Alertmanager
from tests.servers.prometheus import Prometheus
from tests.servers.receiver import Receiver
from tests.support import wait_for


@pytest.fixture
def receiver():
    with Receiver() as made:
        yield made


@contextmanager
def daemon(receiver, command="serve", **settings):
    context = Context(Settings(webhook_url=receiver.url, **settings), command)
    dispatcher = Dispatcher(context, [Webhook(context)])
    dispatcher.start()
    yield dispatcher
    dispatcher.close()


def see(dispatcher, world, after=0.0):
    snapshot = world.snapshot()
    snapshot.taken_at += after
    diagnosis = diagnose(snapshot, NOW + after, Thresholds())
    dispatcher.take("job", Observed(snapshot, lambda: diagnosis, dict))


def hang():
    return World(3).issue(range(3)).wait([0, 1]).set([2], at=stack("load"))


def moved_on():
    return hang().issue([2]).finish(range(3)).set(range(3), still_seconds=0.1)


def test_a_hang_whose_culprit_is_then_killed_is_one_failure(receiver):
    with daemon(receiver) as dispatcher:
        see(dispatcher, hang())
        see(dispatcher, hang(), 11)
        see(dispatcher, hang().set([2], status="ended", exit=Exit(NOW + 12, signal=9)), 15)
        assert len(dispatcher.state("job").report.findings) == 2
        dispatcher.publish([], NOW + 400)
    assert [event for event in receiver.events if event != "changed"] == [
        "opened",
        "confirmed",
        "closed",
    ]


@pytest.mark.parametrize(("least", "events"), [("critical", []), ("warning", ["opened", "closed"])])
def test_a_wait_for_a_working_rank_is_told_only_if_warnings_are_wanted(receiver, least, events):
    with daemon(receiver, notify_severity=least) as dispatcher:
        see(dispatcher, hang().set([2], working="it saves", exerting=True))
        see(dispatcher, moved_on(), 5)
    assert receiver.events == events


@pytest.mark.parametrize(("takes_over", "events"), [(False, []), (True, ["closed"])])
def test_a_follower_is_silent_and_a_new_leader_only_closes(receiver, takes_over, events):
    with daemon(receiver, "run") as dispatcher:
        dispatcher.take("job", Deferred(hang().snapshot(), hang().report(), True, leads=False))
        if takes_over:
            see(dispatcher, hang(), 11)
            see(dispatcher, moved_on(), 15)
    assert receiver.events == events


def test_a_jobs_text_can_ping_nobody(receiver):
    hostile = error("<!channel> @here & \x1b[31m" + "<" * 5000, place="<module>")
    with daemon(receiver) as dispatcher:
        see(dispatcher, hang().set([2], errors=(hostile,)))
    (body,) = receiver.bodies
    assert "&lt;!channel&gt;" in body["text"] and len(body["text"]) < 3000
    assert not any(sign in body["text"] for sign in ("<", ">", "@here", "\x1b"))
    assert "<!channel>" in body["finding"]["summary"]


@pytest.mark.parametrize(
    ("statuses", "tries", "delivered"),
    [([503, 429], 3, True), ([404], 1, False), ([500] * 9, 6, False)],
)
def test_deliveries_are_retried_and_bounded_and_log_no_secret(caplog, statuses, tries, delivered):
    class NoPause(threading.Event):
        def wait(self, _):
            return False

    caplog.set_level(logging.INFO)
    with Receiver(*statuses) as receiver:
        url = receiver.url.replace("//", "//user:s3cret@")
        assert (post.post(url, b"{}", NoPause()), receiver.tries) == (delivered, tries)
    assert not post.post(url, b"{}", NoPause())
    assert "cannot notify 127.0.0.1:" in caplog.text and "s3cret" not in caplog.text


@pytest.mark.parametrize("url", ["htps://host/s3cret", "http://user:s3cret/x@host/hook"])
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="expected a URL") as raised:
        given({"webhook_url": url}, {})
    assert "s3cret" not in str(raised.value)


def test_nothing_is_sent_after_closed(receiver):
    webhook = Webhook(Context(Settings(webhook_url=receiver.url), "run"))
    webhook.handle(gpu_fault("node7")._replace(type="opened"))
    webhook.close()
    webhook.handle(gpu_fault("node7"))
    assert receiver.events == ["opened", "closed"]


def alerts_to(*receivers):
    return alertmanager(Context(Settings(alertmanager_url=" ".join(r.url for r in receivers))))


def test_a_refused_alert_is_sent_again_at_the_end_beside_an_alertmanager_that_hangs(receiver):
    receiver.answering.clear()
    with Receiver(503) as other:
        output = alerts_to(receiver, other)
        output.publish([gpu_fault("node7").job])
        wait_for(lambda: other.tries)
        output.close()
        assert [alert["labels"]["host"] for (alert,) in wait_for(lambda: other.bodies)] == ["node7"]


def test_the_death_of_a_hung_job_is_no_second_alert(receiver):
    output = alerts_to(receiver)
    dispatcher = Dispatcher(Context(Settings()), [])
    see(dispatcher, hang())
    see(dispatcher, hang(), 11)
    see(dispatcher, hang().set([2], status="ended", exit=Exit(NOW + 12, signal=9)), 15)
    assert len(dispatcher.state("job").report.findings) == 2
    output.publish([dispatcher.state("job")])
    ((alert,),) = wait_for(lambda: receiver.bodies)
    assert alert["labels"]["kind"] == "missing_rank"
    output.close()


@pytest.mark.parametrize(("kind", "lingers"), [("gpu_fault", True), ("missing_rank", False)])
def test_the_alert_of_a_resolved_fault_outlasts_the_rule_that_it_inhibits(receiver, kind, lingers):
    output, job = alerts_to(receiver), gpu_fault("node7").job
    (finding,) = job.report.findings
    finding.kind = kind
    output.publish([job])
    wait_for(lambda: receiver.bodies)
    finding.resolved_at = time.time()
    output.publish([job])
    ((alert,),) = wait_for(lambda: receiver.bodies[1:])
    output.close()
    ends_at = datetime.fromisoformat(alert["endsAt"]).timestamp()
    assert ends_at > finding.resolved_at + 300 if lingers else ends_at <= time.time()


def test_a_program_that_is_missing_fails_or_hangs_is_reported(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="not a program"):
        program(Context(Settings(on_finding="notify --all")))
    monkeypatch.setattr("fr_agent.export.notify.program.TIMEOUT_SECONDS", 0.2)
    for body in ("exit 3", "sleep 600"):
        (tmp_path / "tell").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "tell").chmod(0o755)
        context = Context(Settings(on_finding=str(tmp_path / "tell")))
        program(context).handle(gpu_fault("node7")._replace(type="opened"))
        assert context.health.counts_by_component() == {("notifications_failed", "on_finding"): 1}


def test_a_receiver_that_hangs_keeps_nothing_from_a_program_or_from_the_abort(lab, receiver):
    receiver.answering.clear()
    (lab.path / "tell me").write_text('#!/bin/sh\ncat >>"$SCRATCH/events"\n')
    (lab.path / "tell me").chmod(0o755)
    flags = ["--webhook-url", receiver.url, "--on-finding", lab.path / "tell me"]
    env = {"FR_AGENT_JOB": "$(touch pwned)", "FR_AGENT_OWNER": "ml-team"}
    outcome = lab.run(torchrun("stalls", 2), env, flags=[*flags, "--log-level", "debug"])
    told = [json.loads(line) for line in (lab.path / "events").read_text().splitlines()]
    assert [each["event"] for each in told] == ["opened", "confirmed", "closed"]
    assert (told[0]["job"], told[0]["owner"]) == ("$(touch pwned)", "ml-team")
    assert "fetch_forever" in told[0]["line"] and told[0]["finding"]["incident"]
    assert (outcome.code, receiver.tries > 0, "s3cret" in outcome.output) == (124, True, False)
    assert not (lab.path / "pwned").exists()


def test_a_hang_is_one_page_through_prometheus_and_alertmanager(lab, receiver):
    """The daemon of job `direct` sends its own alerts, and that of job `ruled` does not."""
    manager = Alertmanager(lab, receiver.url)
    flags = ["--alertmanager-url", f"http://{manager.address}", "--node-name", "gpu7"]
    servers = {"direct": lab.serve("a", flags=flags), "ruled": lab.serve("b", flags=flags[2:])}
    targets = [f"127.0.0.1:{server.metrics_port}" for server in servers.values()]

    def pages(job):
        return [b["alerts"] for b in receiver.bodies if b["groupLabels"] == {"training_job": job}]

    def states():
        return {
            (a["labels"]["training_job"], a["labels"]["alertname"], a["status"]["state"])
            for a in manager.alerts()
        }

    with Prometheus(targets, manager.address):
        for job, server in servers.items():
            lab.ranks(scenario("pauses"), server.socket, env={"FR_AGENT_JOB": job})
        wait_for(lambda: ("direct", "FrAgentStall", "suppressed") in states())
        wait_for(lambda: pages("direct") and pages("ruled"))
        for job, name in (("direct", "FrAgentVerdict"), ("ruled", "FrAgentStall")):
            ((alert,),) = pages(job)
            assert (alert["labels"]["alertname"], alert["labels"]["host"]) == (name, "gpu7")
            assert "until_exists (scenarios.py:" in alert["annotations"]["summary"]
            address, anchor = alert["annotations"]["runbook_url"].split("#")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert f'id="{anchor}"' in opener.open(address).read().decode()
        incident = pages("direct")[0][0]["annotations"]["incident_url"]
        assert "until_exists" in opener.open(incident).read().decode()
        ask = ["status", "--check", "--socket", servers["direct"].socket, "--job"]
        assert [lab.cli(*ask, name).returncode for name in ("direct", "other")] == [1, 2]
        lab.touch("resume")
        wait_for(lambda: all(name != "FrAgentVerdict" for _, name, _ in states()))
        assert lab.cli(*ask, "direct").returncode == 0
