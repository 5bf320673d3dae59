"""A dispatcher with outputs that a test can watch."""

import threading

from fr_agent.context import Context
from fr_agent.daemon.dispatch import Dispatcher
from fr_agent.export.output import Output
from fr_agent.store.observed import Observed
from tests.builders import NOW, World, stack


class Listener(Output):
    name = "listener"
    event_types = ("opened", "closed", "incident")

    def __init__(self):
        self.events, self.allowed = [], threading.Event()
        self.allowed.set()

    def handle(self, event):
        self.events.append(event)
        self.allowed.wait()

    def of(self, type):
        return [event for event in self.events if event.type == type]


def hang():
    return World(4).issue(range(4)).wait([0, 1, 3]).set([2], at=stack("load"))


def observed(world, at=NOW, diagnosis=None):
    snapshot, diagnosis = world.snapshot(), diagnosis or world.diagnosis()
    snapshot.taken_at = at
    return Observed(snapshot, lambda: diagnosis, dict)


def started(*outputs, context=None):
    dispatcher = Dispatcher(context or Context(), outputs)
    dispatcher.start()
    return dispatcher
