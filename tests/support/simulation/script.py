"""For tests that play one order of events."""

import inspect

from support.simulation.fleet import simulate


def simulated(play):
    """Gives the test a fleet, where pytest would give it `tmp_path`."""

    def test(tmp_path, **cases):
        simulate(lambda fleet: play(fleet, **cases), tmp_path)

    _, *cases = inspect.signature(play).parameters.values()
    test.__signature__ = inspect.Signature([inspect.signature(test).parameters["tmp_path"], *cases])
    return test


def reason(fleet, name="sql"):
    adapter = fleet.api.get(name)
    current = adapter.status.observed_generation == adapter.generation
    return current and adapter.status.condition("Ready").reason


async def serving(fleet, name="sql", **spec):
    fleet.apply(name, **spec)
    await fleet.until(lambda: reason(fleet, name) == "Serving")
