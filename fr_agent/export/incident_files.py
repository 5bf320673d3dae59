"""Saves incidents, and tells a new finding about earlier ones with the same culprit."""

import math
import time
from collections.abc import Sequence

from fr_agent.context import Context
from fr_agent.export.output import Event, Output
from fr_agent.health import Count
from fr_agent.model import Finding, JobState
from fr_agent.store.incidents import Incidents, Summary
from fr_agent.text import count

_REREAD_SECONDS = 300.0  # other daemons may share the folder


class IncidentFiles(Output):
    name = "incident_files"
    event_types = ("incident",)
    max_queued = 16  # each holds a copy of its job's rings
    dropped_count = Count.incidents_failed

    def __init__(self, context: Context) -> None:
        settings, self._health = context.settings, context.health
        self._files = Incidents(
            settings.state_path, settings.max_incidents, settings.max_incident_mb << 20
        )
        self._earlier: list[Summary] = []
        self._read_at = -math.inf

    def handle(self, event: Event) -> None:
        assert event.incident
        try:
            self._files.save(event.incident)
        except OSError as error:
            self._health.add(Count.incidents_failed)
            where = f"incident {event.incident.id} in {self._files.directory}"
            raise OSError(f"cannot save {where}: {error.strerror}") from error
        self._health.add(Count.incidents_saved)
        self._read_at = -math.inf

    def publish(self, jobs: Sequence[JobState]) -> None:
        # Read here and not in `annotate`, since a mount can hang.
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._earlier, self._read_at = self._files.summaries()[0], time.monotonic()

    def annotate(self, finding: Finding) -> None:
        evidence = finding.evidence
        earlier = [s for s in self._earlier if s.id != finding.incident]
        for what, names in (("GPU", evidence.gpus), ("Host", evidence.hosts)):
            for name in names[:8]:
                found = [s for s in earlier if name in (s.gpus if what == "GPU" else s.hosts)]
                if found and "earlier_incidents" not in evidence.figures:
                    finding.advice += (
                        f" {what} {name} was also the culprit in "
                        f"{count(len(found), 'earlier incident')}, last in {found[0].id}."
                    )
                    evidence.figures["earlier_incidents"] = len(found)
