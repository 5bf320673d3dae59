"""Corrects the records of ranks that wait inside destroy_process_group.

PyTorch retires a record just after it wakes the caller. Newer releases detach the recorder before
the group waits for its work, so a collective that had only just finished stays pending for ever.
"""

from functools import cache

from msgspec.structs import replace

from fr_agent.diagnose.state import stacks
from fr_agent.model import Rank


def _may_be_stale(rank: Rank) -> bool:
    several = len(rank.pending) > 1 and not rank.pending[0].streamed
    return several and stacks.in_destroy(stacks.main_frames(rank))


def corrected(ranks: dict[int, Rank]) -> dict[int, Rank]:
    """A rank in destroy_process_group is taken to have finished what any peer has finished.

    It is left as it is if nothing would remain pending, since it must be waiting for something.
    """

    @cache
    def furthest(group: str) -> int:
        known = (rank.progress[group] for rank in ranks.values() if group in rank.progress)
        return max((progress.finished for progress in known), default=0)

    def correct(rank: Rank) -> Rank:
        pending, progress = [], dict(rank.progress)
        for record in rank.pending:
            may_have_finished = record.call.kind == "collective" and record.state != "failed"
            if not may_have_finished or record.seq > furthest(record.group):
                pending.append(record)
            elif (its := progress.get(record.group)) and its.finished < record.seq:
                progress[record.group] = replace(its, finished=record.seq)
        return replace(rank, pending=pending, progress=progress) if pending else rank

    return {n: correct(rank) if _may_be_stale(rank) else rank for n, rank in ranks.items()}
