"""The shipped rules and dashboard, against promtool and a real Prometheus."""

import json
import math
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fr_agent.context import Context
from fr_agent.export.metrics import CONTENT_TYPE, Metrics
from tests.rules import ALL_RULES
from tests.scrapes import finding, hung_node, job, rank, record, source
from tests.servers.prometheus import RULES, Prometheus
from tests.support import ROOT, program, wait_for

DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "fr-agent.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}


@contextmanager
def serving(render):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", CONTENT_TYPE)
            self.end_headers()
            self.wfile.write(render())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def next_scrape():
    """Jobs that the second daemon shows to one scrape only."""
    return []


@pytest.fixture(scope="module")
def prometheus(next_scrape):
    first, second = hung_node(), Metrics(Context())

    def busy():
        first.records(source(), [record(duration_ns=2_000_000)])
        return first.render()

    def fleeting():
        second.publish([next_scrape.pop()] if next_scrape else [])
        return second.render()

    with serving(busy) as one, serving(fleeting) as two, Prometheus([one, two]) as server:
        server.wait_for_scrapes()
        yield server


@pytest.mark.parametrize(
    "arguments", ["test rules rules_test.yaml", "check config prometheus.yaml"]
)
def test_promtool_passes(arguments):
    command = [program("promtool"), *arguments.split()]
    done = subprocess.run(command, cwd=RULES.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("panel", QUERIES)
def test_dashboard_query_returns_data(prometheus, panel):
    query = QUERIES[panel].replace("$training_job", "llama").replace("$__rate_interval", "1m")
    assert "$" not in query

    def numbers():
        return any(math.isfinite(value) for _, value in prometheus.query(query))

    wait_for(numbers, f"data from {query}", timeout=20)


def test_dashboard_offers_the_jobs_by_name(prometheus):
    (variable,) = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    metric, name = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert "llama" in prometheus.api(f"label/{name}/values", **{"match[]": metric})


def test_crash_seen_in_one_scrape_pages_and_names_the_rank(prometheus, next_scrape):
    name = 'a "quoted" \\ {{ job }}'
    next_scrape.append(job([rank(3, status="ended")], name, [finding("rank_died", [3])]))
    wait_for(lambda: prometheus.alerts("FrAgentFault"), "the page")
    wait_for(lambda: len(prometheus.query("fr_agent_world_size")) == 1, "the job to expire")
    (alert,) = prometheus.alerts("FrAgentFault")
    assert alert["labels"]["training_job"] == name
    assert alert["annotations"]["culprits"].strip() == "rank 3 (node1);"


def test_a_stall_pages_without_a_wait(prometheus):
    (alert,) = wait_for(lambda: prometheus.alerts("FrAgentStall", state=None), "the alert")
    assert (alert["state"], alert["labels"]["kind"]) == ("firing", "missing_rank")


def test_every_rule_evaluates_on_real_series(prometheus):
    def evaluated():
        rules = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    wait_for(lambda: prometheus.query("rank_group:fr_agent_rank_lag:collectives"), "the rules")
    assert [rule["health"] for rule in wait_for(evaluated)] == ["ok"] * len(ALL_RULES)
