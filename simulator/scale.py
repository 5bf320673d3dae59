"""Big stalled jobs for benchmarks, made without simulating each rank.

In a tensor- and data-parallel job, all replicas but the culprit's behave alike. So two replicas are
simulated, and each rank's pickle is its counterpart's with other groups and another clock.
"""

import pickle
from pathlib import Path
from random import Random

from simulator.engine import NEVER, Dialect, Job, Setup
from simulator.layout import Group, Layout
from simulator.pickling import Pickler, literal
from simulator.plan import Style
from simulator.recorder import Dump, dumps_at_stall

RANKS_PER_HOST = 8  # and in a tensor-parallel group
_SKEW_NS = 5_000_000


class _Template:
    """A simulated rank's pickle. Group names appear once, before the entries, then by memo slot."""

    def __init__(self, dump: Dump, groups: list[Group]) -> None:
        used = {group.name: group for group in groups if group.name in dump["pg_config"]}
        self.axes = [group.axis for group in used.values()]
        config = {
            f"name of {g.axis}": {
                "name": f"name of {g.axis}",
                "desc": g.title[1],
                "ranks": f"ranks of {g.axis}",
            }
            for g in used.values()
        }
        entries = []
        for entry in dump["entries"]:
            name, desc = entry["process_group"]
            entries.append({**entry, "process_group": (f"name of {used[name].axis}", desc)})
        pickler = Pickler()
        data = pickler.finish({**dump, "pg_config": config, "entries": entries})
        split = data.index(literal("entries"))
        self.head, self._size = data[:split], len(data) - split
        # As one huge number, all the times move by one multiplication and one addition.
        ones = bytearray(self._size)
        for offset in pickler.long_offsets:
            ones[offset - split] = 1
        self._body = int.from_bytes(data[split:], "little")
        self._ones = int.from_bytes(ones, "little")

    def body(self, clock_offset_ns: int) -> bytes:
        return (self._body + clock_offset_ns * self._ones).to_bytes(self._size, "little")


class LargeJob:
    """One rank's CPU stalls in a job whose rings have all wrapped."""

    def __init__(self, world_size: int, entries: int, seed: int, dialect: Dialect) -> None:
        if world_size % RANKS_PER_HOST or world_size < 2 * RANKS_PER_HOST or entries < 8:
            raise ValueError("a large job has two or more hosts of 8 ranks, and 8 or more entries")
        rng = Random(f"large {seed}")
        self.world_size = world_size
        self.culprit = rng.randrange(world_size)
        self.culprits = frozenset({self.culprit})
        self._offsets = [
            rng.randint(-_SKEW_NS, _SKEW_NS) for _ in range(world_size // RANKS_PER_HOST)
        ]
        self._groups = {
            (group.axis, rank): (literal(group.name), members)
            for group in Layout(RANKS_PER_HOST, world_size // RANKS_PER_HOST, 1).groups
            for members in [literal(str(list(group.ranks)))]
            for rank in group.ranks
        }

        layout = Layout(RANKS_PER_HOST, 2, 1)
        job = Job(
            Setup(layout, Style(), dialect, ring=entries, run_ahead=min(32, entries // 4)), rng
        )
        job.warm_up()
        while len(job.ranks[0].ops) < entries:
            job.play(job.plan)
        place = rng.randrange(len(job.plan))
        job.play(job.plan[:place])
        job.ranks[self.culprit % RANKS_PER_HOST].spend("sleep", NEVER)
        job.play_until_stalled(job.plan[place:])
        dumps = dumps_at_stall(job, "full")
        self._templates = [_Template(dump, layout.groups) for dump in dumps.values()]

    def host(self, rank: int) -> str:
        return f"node{rank // RANKS_PER_HOST}"

    def pickled(self, rank: int) -> bytes:
        host, local = divmod(rank, RANKS_PER_HOST)
        with_culprit = host == self.culprit // RANKS_PER_HOST
        template = self._templates[local if with_culprit else RANKS_PER_HOST + local]
        head = template.head
        for axis in template.axes:
            name, members = self._groups[axis, rank]
            head = head.replace(literal(f"name of {axis}"), name)
            head = head.replace(literal(f"ranks of {axis}"), members)
        return head + template.body(self._offsets[host])

    def dump(self, rank: int) -> Dump:
        dump: Dump = pickle.loads(self.pickled(rank))
        return dump

    def write(self, folder: Path) -> None:
        """Save `trace_0` and so on."""
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(self.world_size):
            (folder / f"trace_{rank}").write_bytes(self.pickled(rank))


def large(world_size: int, entries: int, seed: int = 0, dialect: Dialect = "legacy") -> LargeJob:
    return LargeJob(world_size, entries, seed, dialect)
