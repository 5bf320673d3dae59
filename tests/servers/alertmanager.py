"""A real Alertmanager on loopback, with the shipped configuration."""

import http.client
import json
from contextlib import closing

from tests.support import ROOT, free_port, program, wait_for

CONFIG = ROOT / "deploy" / "prometheus" / "alertmanager.yaml"


class Alertmanager:
    """It sends its pages to `receiver_url`, and ends with the lab."""

    def __init__(self, lab, receiver_url, prefix=(), host="127.0.0.1"):
        self.address = f"{host}:{free_port()}"
        config = lab.path / "alertmanager.yaml"
        config.write_text(CONFIG.read_text().replace("http://localhost:5001/", receiver_url))
        flags = [f"--config.file={config}", f"--storage.path={lab.path / 'alertmanager'}"]
        flags += [f"--web.listen-address={self.address}", "--cluster.listen-address="]
        process = lab.start([*prefix, program("prometheus-alertmanager"), *flags])
        wait_for(lambda: "Listening on" in process.output or process.poll() is not None)
        assert process.poll() is None, process.output

    def alerts(self):
        """Those that fire, inhibited or not."""
        with closing(http.client.HTTPConnection(self.address, timeout=30)) as connection:
            connection.request("GET", "/api/v2/alerts")
            return json.load(connection.getresponse())
