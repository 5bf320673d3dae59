"""The sentences of `straggler`."""

from collections import Counter

from fr_agent.diagnose.cause import Cause
from fr_agent.diagnose.rules.straggler import Straggling
from fr_agent.diagnose.state import stacks
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import phrases
from fr_agent.diagnose.wording.phrases import name, place, verb
from fr_agent.diagnose.wording.words import Sentences, Words


def _usual_place(rank: RankState) -> str:
    places = Counter(place(s) for s in rank.facts.samples if s and not stacks.in_c10d(s))
    line, times = places.most_common(1)[0] if places else ("", 0)
    return line if times >= 2 and 2 * times >= places.total() else ""


def _late(view: View, cause: Cause[Straggling]) -> Words:
    number, late, cost, throttled = cause.details
    rank, group = view.ranks[number], late.group
    summary = (
        f"{name(view, cause.culprits)} {verb(cause.culprits, 'is', 'are')} persistently "
        f"{late.seconds * 1000:.0f} ms late for {group.signatures[late.at]} in "
        f"{phrases.label(view, group.key)}, which cost {cost:.1f} rank-seconds "
        f"in {group.seconds:.1f} s."
    )
    if line := _usual_place(rank):
        summary += f" Rank {number} is most often in {line}."
    if throttled:
        summary += f" Rank {number}'s GPU is throttled: {', '.join(throttled)}."
    words = Words(summary, host=rank.facts.host or "its node")
    words.figures = {
        "late_seconds": late.seconds,
        "rank_seconds": cost,
        "window_seconds": group.seconds,
        "late_since": late.since_ns / 1e9,
        "late_until": late.until_ns / 1e9,
    }
    return words


SENTENCES: Sentences = {
    "late": (_late, "compare its data and its node's load with its peers'."),
    "gpu_throttled": (_late, "check the cooling and power of {host}, or drain it."),
}
