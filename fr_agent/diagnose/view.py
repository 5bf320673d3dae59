"""What a rule may read. Each analysis is made once, when the first rule asks for it."""

import math
from functools import cached_property
from signal import SIGKILL

from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.analysis import call_sites, dead_ends, delays, disagreements, origins
from fr_agent.diagnose.analysis.votes import Disagreement
from fr_agent.diagnose.analysis.wait_graph import WaitGraph
from fr_agent.diagnose.job import JobStates
from fr_agent.diagnose.state import errors
from fr_agent.diagnose.state.failure import STOP_SIGNALS, failed_at
from fr_agent.diagnose.state.rank import RankState


class View(JobStates):
    @cached_property
    def lines(self) -> call_sites.Lines:
        return call_sites.Lines(self.snapshot.sites)

    @cached_property
    def disagreements(self) -> list[Disagreement]:
        return disagreements.find(self, self.lines)

    @cached_property
    def origins(self) -> origins.Origins:
        return origins.find(self, any(each.at_front for each in self.disagreements))

    @cached_property
    def graph(self) -> WaitGraph:
        return WaitGraph(self, self.origins.failed)

    @cached_property
    def dead_ends(self) -> dead_ends.DeadEnds:
        troubled = any(rank.ended or rank.victim for rank in self.troubled) or self.origins.failed
        if not troubled and not any(rank.stalled and rank.waits for rank in self.ranks.values()):
            return dead_ends.DeadEnds()
        mismatched = {each.group for each in self.disagreements if each.at_front}
        return dead_ends.find(self, self.graph, self.origins.failed, mismatched)

    @cached_property
    def delays(self) -> delays.Delays:
        return delays.find(self)

    @cached_property
    def stopped_at(self) -> float | None:
        """When someone began to end the job."""
        facts = [rank.facts for rank in self.troubled]
        times = [rank.stopping_at for rank in self.snapshot.ranks.values() if rank.stopping_at]
        times += [r.exit.at for r in facts if r.exit and r.exit.signal in (*STOP_SIGNALS, SIGKILL)]
        times += [e.at for r in facts for e in r.errors if errors.nature(e) is errors.Nature.STOP]
        return min(times, default=None)

    @cached_property
    def aborted(self) -> list[RankState]:
        """The victims that a peer's failure ended before anyone stopped the job."""
        return [
            rank
            for rank in sorted(self.victims, key=lambda rank: rank.number)
            if rank.failures.has_fatal_error(before=self.stopped_at or math.inf)
        ]

    @cached_property
    def settling(self) -> bool:
        """Something has just gone wrong, and evidence that could overturn a verdict may come."""
        if not self.snapshot.live or not self.thresholds.settle_seconds:
            return False
        return self._after_a_failure() if self.troubled else self._after_a_mismatch()

    def _after_a_failure(self) -> bool:
        ages = {r.number: self.now - at for r in self.troubled if (at := failed_at(r.facts))}
        age = max(
            (each for each in ages.values() if each < limits.RECENT_FAILURE_SECONDS), default=-1
        )
        if not 0 <= age < limits.LONGEST_SETTLE_SECONDS:
            return False
        others = (rank for number, rank in self.snapshot.ranks.items() if number not in ages)
        undecided = any(not (rank.pending and rank.current) for rank in others)
        return age < self.thresholds.settle_seconds or (undecided and len(ages) > 1)

    def _after_a_mismatch(self) -> bool:
        """A record can come before the stack that shows its line, and any error behind it."""
        settle = self.thresholds.settle_seconds
        critical = (each for each in self.disagreements if each.is_critical)
        named = self.states(number for each in critical for number in each.named)
        return any(
            0 <= self.now - (record.created_ns - rank.facts.clock_offset_ns) / 1e9 < settle
            for rank in named
            if rank.still_seconds < settle and not rank.uses_streams
            for record in rank.facts.pending[:1]
        )
