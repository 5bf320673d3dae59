"""Saves incidents on a thread of its own, so that a slow or full disk delays no verdict."""

import logging
import threading

from fr_agent.health import Health
from fr_agent.model import Finding, Incident
from fr_agent.store.incidents import Incidents, Summary
from fr_agent.text import count

MAX_UNSAVED = 16
_RETRY_SECONDS = 5.0
_CLOSE_SECONDS = 10.0
_REREAD_SECONDS = 300.0  # other daemons may share the folder

log = logging.getLogger(__name__)


class Archive:
    def __init__(self, incidents: Incidents, health: Health) -> None:
        self.incidents, self._health = incidents, health
        self._unsaved: dict[str, Incident] = {}
        self._changed = threading.Condition()
        self._closing = False
        self._earlier: list[Summary] = []  # read on its own thread, since a mount can hang
        self._thread = threading.Thread(target=self._run, name="archive", daemon=True)
        self._thread.start()

    def save(self, incident: Incident) -> None:
        with self._changed:
            self._unsaved[incident.id] = incident
            if len(self._unsaved) > MAX_UNSAVED:
                del self._unsaved[next(iter(self._unsaved))]
                self._health.add("incidents_failed")
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        failing = False
        while True:
            self._earlier = self.incidents.summaries()[0]
            with self._changed:
                if failing:
                    self._changed.wait_for(lambda: self._closing, _RETRY_SECONDS)
                if not self._changed.wait_for(
                    lambda: self._unsaved or self._closing, _REREAD_SECONDS
                ):
                    continue
                if not self._unsaved:
                    return
                incident = self._unsaved.pop(next(iter(self._unsaved)))
            try:
                self.incidents.save(incident)
                self._health.add("incidents_saved")
                failing = False
            except OSError as error:
                self._health.add("incidents_failed")
                if not failing:
                    log.error(
                        "cannot save incident %s in %s: %s",
                        incident.id,
                        self.incidents.directory,
                        error.strerror,
                    )
                with self._changed:
                    failing = not self._closing
                    if failing:
                        self._unsaved.setdefault(incident.id, incident)

    def add_record_of(self, finding: Finding) -> None:
        """Say in its advice whether its GPU or host was the culprit before."""
        evidence = finding.evidence
        earlier = [s for s in self._earlier if s.id != finding.incident]
        for what, names in (("GPU", evidence.gpus), ("Host", evidence.hosts)):
            for name in names[:8]:
                if found := [s for s in earlier if name in (s.gpus if what == "GPU" else s.hosts)]:
                    finding.advice += (
                        f" {what} {name} was also the culprit in "
                        f"{count(len(found), 'earlier incident')}, last in {found[0].id}."
                    )
                    evidence.figures["earlier_incidents"] = len(found)
                    return
