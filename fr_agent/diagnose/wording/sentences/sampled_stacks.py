"""The sentences for a job whose stacks were sampled from outside."""

from fr_agent.diagnose.cause import Cause
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import whereabouts
from fr_agent.diagnose.wording.phrases import name, verb, waits, within
from fr_agent.diagnose.wording.whereabouts import where
from fr_agent.diagnose.wording.words import Sentences, Words, operation_of
from fr_agent.text import name_ranks, sentence

_LOOK_LONGER = "`--seconds 30` shows whether this lasts"


def _step(rank: RankState) -> str:
    if rank.facts.status == "stopped":
        return "find what stopped the process (a debugger, SIGSTOP); SIGCONT resumes it"
    if rank.blocked_thread:
        return whereabouts.what_to_check(rank)
    return f"see what {whereabouts.line_to_fix(rank) or 'that rank'} waits for"


def _outside(view: View, cause: Cause[None]) -> Words:
    ranks = view.states(cause.culprits or cause.suspects)
    named, be = name(view, [rank.number for rank in ranks]), verb(ranks, "is", "are")
    state = "working" if cause.reason == "others_work" else "outside the wait that others are in"
    return Words(
        f"{named} {be} {state}{where(ranks)}. "
        f"{sentence(waits(cause.waiting))}{where(view.states(cause.waiting))}."
        + " Nobody is blamed."
        * (not cause.culprits),
        step=_step(ranks[0]),
    )


def _lock_held(view: View, cause: Cause[None]) -> Words:
    line, queue = within(view.ranks[cause.culprits[0]].stack), view.ranks[cause.waiting[0]].stack
    return Words(
        f"{name(view, cause.culprits)} {verb(cause.culprits, 'holds', 'hold')} "
        f"{operation_of(view, cause)} while waiting for other ranks{line}. "
        f"{sentence(waits(cause.waiting))} for that lock{within(queue)}.",
        line=line,
    )


def _all_wait(view: View, cause: Cause[None]) -> Words:
    odd = f" The GPUs spin, but that of {name(view, cause.suspects)} is idle."
    return Words(
        f"Every rank that was seen waits{where(view.states(cause.waiting))}."
        f"{odd * bool(cause.suspects)} Stacks cannot show for whom, so nobody is blamed."
    )


def _none_waits(view: View, cause: Cause[None]) -> Words:
    ranks = view.states(cause.suspects or cause.shown)
    who = name_ranks(cause.suspects) if cause.suspects else "every rank that was seen"
    return Words(
        f"{who} stood still{where(ranks)}. Nobody is blamed: no rank was seen in a wait.",
        step=_step(ranks[0]),
    )


SENTENCES: Sentences = {
    "outside_the_wait": (_outside, "{step}."),
    "outside_unproven": (_outside, f"{_LOOK_LONGER}. If it does, {{step}}."),
    "others_work": (_outside, "nothing is wrong if this work is meant to take long."),
    "lock_held_in_a_wait": (_lock_held, "release the lock before the collective{line}."),
    "all_wait": (
        _all_wait,
        f"{_LOOK_LONGER}. If it does, compare the lines. Under `fr-agent run`, records decide.",
    ),
    "none_waits": (_none_waits, f"{_LOOK_LONGER}. If it does, {{step}}."),
}
