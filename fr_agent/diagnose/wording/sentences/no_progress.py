"""The sentences of `no_progress`."""

from fr_agent.diagnose.cause import Cause
from fr_agent.diagnose.rules.no_progress import Classes
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import whereabouts
from fr_agent.diagnose.wording.phrases import name, verb
from fr_agent.diagnose.wording.words import Sentences, Words


def _step(ranks: list[RankState]) -> str:
    stuck = next((rank for rank in ranks if rank.blocked_thread), None)
    line = whereabouts.line_to_fix(ranks[0])
    return whereabouts.what_to_check(stuck) if stuck else f"see what {line or 'the job'} waits for"


def _all_idle(view: View, cause: Cause[Classes]) -> Words:
    ranks = [rank for alike in cause.details for rank in alike]
    lasted = f"for {cause.blocked_seconds:.0f} s, and none waits in a collective"
    everyone = "every rank" if view.sees_every_rank else "every rank seen here"
    told = f"{everyone} has been idle {lasted}{whereabouts.where(ranks)}."
    if cause.culprits:
        usual, ranks = cause.details
        told = (
            f"{name(view, cause.culprits)} is not where the others are{whereabouts.where(ranks)}. "
            f"The other ranks have been idle too {lasted}{whereabouts.where(usual)}."
        )
    return Words(told, step=_step(ranks))


def _outlives(view: View, cause: Cause[Classes]) -> Words:
    ranks = view.states(cause.shown)
    others = "the other ranks" if view.sees_every_rank else "the other ranks seen here"
    working = (
        f" Rank {ranks[0].number} is working: {work}." if (work := ranks[0].facts.working) else ""
    )
    return Words(
        f"{name(view, cause.shown)} {verb(ranks, 'has', 'have')} not exited, "
        f"{cause.blocked_seconds:.0f} s after {others} did"
        f"{whereabouts.where(ranks)}.{working}"
    )


SENTENCES: Sentences = {
    "all_idle": (_all_idle, "{step}, unless the job is meant to be idle."),
    "outlives_peers": (
        _outlives,
        "unless it has work left, stop the thread or the cleanup that keeps it.",
    ),
}
