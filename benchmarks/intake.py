"""The daemon's peak intake, and what it does past its limit.

Eight ranks send as fast as the daemon reads, to a daemon whose limit is out of the way. A dump has
1,400 new entries, as at the hook's cadence, and only those count. One that is read in place has
little else, and PyTorch's own has the whole ring of 2,000. Typed records come 1,024 to a message,
as from `Recorder`. The forms alternate, and the clock stops when the daemon has counted the last
record.

The dumps repeat four calls. A variant of each form gives every entry a size of its own, which is
the daemon's worst case.

Then dumps flood a daemon whose limit is 5,000 records a second, and one rank misses a collective
while a second job keeps the flood up. The daemon must count every record, shed some, and blame that
rank alone.
"""

import time
from contextlib import closing
from statistics import median

from benchmarks.rig import BenchmarkError, serve, wait_for
from benchmarks.sender import RANKS, RING, Ranks, Traffic, pulse
from benchmarks.table import Row, alternate, spread

NEW_PER_DUMP = 1400
PER_MESSAGE = 1024
LOW_LIMIT = 5000
CULPRIT = 5
_IN_PLACE, _WHOLE, _TYPED = "dumps read in place", "PyTorch's own dumps", "typed records"
_VARYING = ", in which no size repeats"


def _flood(ranks: Ranks, traffic: Traffic, form: str, messages: int, issued: int = 0) -> int:
    """How many operations each rank has then issued."""
    for _ in range(messages):
        sent = issued
        issued += PER_MESSAGE if form == _TYPED else NEW_PER_DUMP if issued else RING
        if form == _WHOLE:
            ranks.send(traffic.whole_dump(issued))
        else:
            ranks.send((traffic.records if form == _TYPED else traffic.ring_dump)(sent, issued))
        ranks.send(pulse())
    return issued


def _peak(form: str, messages: int) -> float:
    with serve(max_records_per_second=10**9) as daemon, closing(Ranks(daemon.socket)) as ranks:
        traffic = Traffic(varying=form.endswith(_VARYING))
        began = time.monotonic()
        sent = _flood(ranks, traffic, form.removesuffix(_VARYING), messages) * RANKS
        arrived = wait_for(lambda: daemon.count("records_received") >= sent, 60)
        seconds = time.monotonic() - began
        if not arrived or daemon.count("records_lost") or daemon.count("records_shed"):
            raise BenchmarkError("records were lost below the limit")
    return sent / seconds


def _overload(messages: int) -> Row:
    with (
        serve(max_records_per_second=LOW_LIMIT, stall_after=1) as daemon,
        closing(Ranks(daemon.socket)) as ranks,
        closing(Ranks(daemon.socket)) as others,
    ):
        traffic = Traffic()
        before = _flood(ranks, traffic, _IN_PLACE, messages)
        issued = before + NEW_PER_DUMP
        waiting, absent = (traffic.ring_dump(before, issued, waits) for waits in (True, False))
        for rank in range(RANKS):
            ranks.send(absent if rank == CULPRIT else waiting, only=rank)
        stalled_at, flooded = time.monotonic(), 0

        def is_saved() -> bool:
            nonlocal flooded
            flooded = _flood(others, traffic, _IN_PLACE, 1, flooded)
            ranks.send(pulse(time.monotonic() - stalled_at))
            return daemon.count("incidents_saved") > 0

        wait_for(is_saved, 15)
        named = [(f["kind"], f["severity"], f["culprit_ranks"]) for f in daemon.findings()]
        sent = (issued + flooded) * RANKS + RANKS - 1
        wait_for(lambda: daemon.count("records_received") >= sent, 15)
        received, shed = daemon.count("records_received"), daemon.count("records_shed")
    right = named == [("missing_rank", "critical", [CULPRIT])]
    return Row(
        f"Past a limit of {LOW_LIMIT:,} records a second",
        f"counted {received:,} of {sent:,}, shed {shed:,}, "
        + ("named the missing rank" if right else f"found {named}"),
        target="sheds, counts, and names a hang",
        met=right and shed > 0 and received == sent,
    )


def run(quick: bool) -> list[Row]:
    rounds, messages = (1, 8) if quick else (3, 16)
    forms = [_IN_PLACE, _IN_PLACE + _VARYING, _WHOLE, _WHOLE + _VARYING, _TYPED]
    runs = alternate(forms, rounds, lambda form: _peak(form, messages))
    rows = [
        Row(
            f"Daemon's peak intake, {form}",
            spread(rates, " a second", ",.0f"),
            target="50,000 a second",
            met=median(rates) >= 50_000,
        )
        for form, rates in runs.items()
    ]
    return [*rows, _overload(messages)]
