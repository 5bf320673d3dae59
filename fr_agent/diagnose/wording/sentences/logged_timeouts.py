"""The sentences for a log's timeouts."""

import os
import shlex

from fr_agent.diagnose.cause import Cause, Point
from fr_agent.diagnose.rules.logged_timeouts import Sides
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import phrases
from fr_agent.diagnose.wording.phrases import listed, name, verb, within
from fr_agent.diagnose.wording.words import Sentences, Words
from fr_agent.model import Side
from fr_agent.text import name_ranks, sentence


def _operation(view: View, at: Point) -> str:
    """Older releases do not print the group, and the oldest not the position."""
    return phrases.operation(view, at) if at.group else at.op + f" #{at.seq}" * bool(at.seq)


def _places(view: View) -> list[Side]:
    """The victims by their lines, the most first."""
    found: dict[str, list[int]] = {}
    for rank in view.victims:
        if frames := next((error.frames for error in rank.facts.errors if error.frames), None):
            found.setdefault(phrases.place(frames), []).append(rank.number)
    return sorted((Side(r, text) for text, r in found.items()), key=lambda side: -len(side.ranks))


def _victims(view: View, cause: Cause[Sides]) -> str:
    if cause.details:
        at, ranks = cause.details[0]
        line = within(view.ranks[ranks[0]].facts.errors[0].frames, "at")
        elsewhere = ", and others elsewhere" * (len(cause.details) > 1)
        return sentence(
            f"{name_ranks(ranks)} timed out in {_operation(view, at)}{line}{elsewhere}."
        )
    late = [rank for rank in view.victims if rank.timed_out]
    ranks, how = (
        [rank.number for rank in late or view.victims],
        "timed out" if late else "lost a peer",
    )
    places = _places(view)
    line = f" in {places[0].text}" if len(places) == 1 else ""
    return sentence(f"{name_ranks(ranks)} {how}{line}.")


def _next_step(view: View) -> str:
    paths = [event.text for event in view.snapshot.events if event.kind == "dumps"]
    if folders := sorted({os.path.dirname(path) or "." for path in paths}):
        return (
            f"PyTorch wrote dumps to {listed(folders)}, each on its rank's node. Gather them, and "
            f"run `fr-agent analyze LOG {shlex.quote(folders[0])}`"
        )
    if any(error.source == "operation" for rank in view.victims for error in rank.facts.errors):
        return (
            "PyTorch writes dumps to TORCH_FR_DUMP_TEMP_FILE plus the rank, by default "
            "~/.cache/torch/comm_lib_trace_rank_N on each node. Give them beside this log"
        )
    return "start the job under `fr-agent run`, or use `fr-agent inspect` while it hangs"


def _words(view: View, cause: Cause[Sides], told: str) -> Words:
    sides = [Side(ranks, _operation(view, at)) for at, ranks in cause.details]
    return Words(told, sides or _places(view), step=_next_step(view))


def _absent(view: View, cause: Cause[Sides]) -> Words:
    (at, _), rank = cause.details[0], view.ranks[cause.culprits[0]].facts
    why = "It alone printed nothing."
    for group, counters in rank.progress.items():
        why = f"It had nothing pending in {phrases.label(view, group)}, after #{counters.finished}."
    told = f"{name(view, cause.culprits)} never reached {_operation(view, at)}. {why}"
    return _words(view, cause, f"{told} {_victims(view, cause)}")


def _undecided(view: View, cause: Cause[Sides]) -> Words:
    suspects, told = name(view, cause.suspects), "Every rank that the log shows was waiting."
    if cause.reason == "behind_by_the_log":
        at = _operation(view, cause.details[1][0])
        told = f"{suspects} {verb(cause.suspects, 'is', 'are')} behind, in {at}."
    elif cause.unknown:
        told = f"{name(view, cause.unknown)} printed no such error."
    told = f"{_victims(view, cause)} {sentence(told)} The log cannot name a culprit."
    return _words(view, cause, told)


SENTENCES: Sentences = {
    "absent_by_the_log": (_absent, "read that rank's last lines, and look at its node."),
    "not_in_the_log": (_undecided, "{step}."),
    "behind_by_the_log": (_undecided, "look for an Xid or a link error on that node. {step}."),
    "all_timed_out": (_undecided, "{step}."),
}
