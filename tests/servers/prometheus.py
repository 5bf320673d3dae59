"""A real Prometheus on loopback, with the shipped rules."""

import json
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support import ROOT, free_port, program, wait_for

RULES = ROOT / "deploy" / "prometheus" / "rules.yaml"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    """`with Prometheus(["127.0.0.1:9477"]) as prometheus:` scrapes every second.

    Prometheus takes about five seconds to begin scraping: start it early, or `wait_for_scrapes()`.
    """

    def __init__(self, targets, alertmanager=None):
        self._alertmanagers = [{"static_configs": [{"targets": [alertmanager]}]}] * bool(
            alertmanager
        )
        self.targets = list(targets)
        self.address = f"127.0.0.1:{free_port()}"

    def __enter__(self):
        executable = program("prometheus")
        self._directory = tempfile.TemporaryDirectory(prefix="prometheus-")
        self._home = Path(self._directory.name)
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "alerting": {"alertmanagers": self._alertmanagers},
            "scrape_configs": [
                {"job_name": "fr-agent", "static_configs": [{"targets": self.targets}]}
            ],
        }
        (self._home / "config.yaml").write_text(json.dumps(config))
        command = [
            executable,
            f"--config.file={self._home / 'config.yaml'}",
            f"--storage.tsdb.path={self._home / 'data'}",
            f"--web.listen-address={self.address}",
        ]
        with open(self._home / "log", "wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_for(self._ready, "Prometheus to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    def api(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _DIRECT.open(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path} {parameters}: {error.read().decode()}") from None

    def query(self, expression):
        """An instant query's result, as (labels, value) pairs."""
        result = self.api("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def alerts(self, name=None, state="firing"):
        """Alerts as the API gives them, with `labels` and `annotations`. None matches any."""
        return [
            alert
            for alert in self.api("alerts")["alerts"]
            if name in (None, alert["labels"]["alertname"]) and state in (None, alert["state"])
        ]

    def wait_for_scrapes(self):
        wait_for(lambda: len(self.query("up == 1")) == len(self.targets), "every target's scrape")

    def _ready(self):
        assert self._process.poll() is None, (self._home / "log").read_text()
        try:
            _DIRECT.open(f"http://{self.address}/-/ready", timeout=30).close()
        except OSError:
            return False
        return True
