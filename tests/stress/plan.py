"""What each rank does at each step, which follows from the seed alone."""

import random

RANKS = 2
ACTIONS = ("fork", "process", "program", "threads", "garbage", "collect", "pause", "idle")


def steps(seed, rank):
    """Each step's action and its number, which the action must hand back."""
    draw = random.Random(f"{seed} {rank}")
    while True:
        yield from [
            (action, draw.randrange(1, 100)) for action in draw.sample(ACTIONS, len(ACTIONS))
        ]
