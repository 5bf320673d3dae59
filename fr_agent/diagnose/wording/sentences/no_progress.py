"""The sentences of `no_progress`."""

from fr_agent import host_lists
from fr_agent.diagnose.cause import Cause
from fr_agent.diagnose.rules.no_progress import Classes
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import whereabouts
from fr_agent.diagnose.wording.phrases import listed, name, verb
from fr_agent.diagnose.wording.words import Sentences, Words
from fr_agent.model import Joining
from fr_agent.text import name_ranks

_SHOWN_NODES = 16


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


def _come(view: View, joining: Joining) -> set[str]:
    return {*joining.hosts, *(rank.host for rank in view.snapshot.ranks.values())}


def _absent(view: View, joining: Joining) -> str:
    hosts = _come(view, joining)
    come = hosts | {host.partition(".")[0] for host in hosts}
    names = host_lists.hosts(joining.node_list)
    absent = [host for host in names if host not in come]
    # The list says nothing if its names are not those that the nodes have.
    if absent and len(names) - len(absent) >= len(hosts):
        return listed(absent, _SHOWN_NODES)
    numbers = set(range(joining.needed)).difference(joining.node_ranks)
    return f"node {name_ranks(numbers)}" if joining.node_ranks and numbers else ""


def _not_joined(view: View, cause: Cause[Joining]) -> Words:
    joining, waited = cause.details, f"{cause.blocked_seconds:.0f} s"
    if joining.asked == "no_store":
        return Words(f"This node has waited for {waited} for the job's store, at {joining.store}.")
    if joining.asked == "one":
        return Words(f"This node has waited for {waited} for the job's other nodes.", who="them")
    come = len(_come(view, joining)) if view.ranks else view.snapshot.nodes
    needed, absent = (
        joining.needed or len(host_lists.hosts(joining.node_list)),
        _absent(view, joining),
    )
    return Words(
        f"The job has {come} of its {needed} nodes, and no other has joined for {waited}."
        + f" Missing: {absent}." * bool(absent),
        who=absent or "the other nodes",
    )


SENTENCES: Sentences = {
    "nodes_not_joined": (_not_joined, "see whether the job has started on {who}, under fr-agent."),
    "no_store": (_not_joined, "see whether the job has started on that host, and can be reached."),
    "all_idle": (_all_idle, "{step}, unless the job is meant to be idle."),
    "outlives_peers": (
        _outlives,
        "unless it has work left, stop the thread or the cleanup that keeps it.",
    ),
}
