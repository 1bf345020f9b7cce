"""The state that a fleet must come to once the faults have ended."""

from support.simulation.judge import digest_of, fault_of, served


def unsettled(fleet):
    """What is not yet as it should be."""
    adapters = fleet.api.adapters.values()
    for adapter in adapters:
        for problem in _of_object(fleet, adapter):
            yield f"{adapter.name} {problem}"
    needed = {route for adapter in adapters for route in served(adapter.status)}
    needed |= {
        (a.spec.pool, digest_of(_head(fleet, a.spec.canary))) for a in adapters if a.spec.canary
    }
    for pod in fleet.live_pods():
        for digest in pod.holdings.pins:
            if (pod.pool, digest) not in needed:
                yield f"{pod.name} still pins {fleet.weights[digest]}"


def _of_object(fleet, adapter):
    status, ready = adapter.status, adapter.status.condition("Ready")
    if status.observed_generation != adapter.generation or status.holds("Reconciling"):
        yield f"is at {ready}"
        return
    reason, digests = _outcome(fleet, adapter)
    if ready.reason != reason and not (reason is None and status.holds("Stalled")):
        yield f"is at {ready}, and not {reason}"
    if [digest for _, digest in served(status)][: len(digests)] != digests:
        yield f"does not serve {[fleet.weights[digest] for digest in digests]}"
    if status.holds("Available") != bool(status.digest):
        yield "is wrong about being Available"
    if status.digest and status.ready_replicas != len(fleet.holders(status.pool, status.digest)):
        yield "miscounts its replicas"
    for pool, digest in served(status):
        pods = sum(pod.pool == pool for pod in fleet.live_pods())
        if len(fleet.holders(pool, digest)) < adapter.spec.replicas_among(pods):
            yield "lacks replicas"


def _outcome(fleet, adapter):
    """Its reason, or None for any stall, and the stable version and canary that it must have."""
    spec, status, name = adapter.spec, adapter.status, adapter.wanted_name
    everyone = fleet.api.adapters.values()
    owners = [a for a in everyone if a.status.served_name == name]
    owners = owners or [a for a in everyone if a.wanted_name == name]
    if min(owners, key=lambda a: a.created) != adapter:
        return "NameConflict", []
    known = [version.digest for version in (*status.history, status.canary) if version]
    if spec.digest and spec.digest not in known:
        return None, []
    wanted = [fleet.weights[spec.digest] if spec.digest else _head(fleet, spec)]
    wanted += [_head(fleet, spec.canary)] if spec.canary else []
    digests = []
    for weights in wanted:
        if reason := fault_of(weights, spec):
            return reason, digests
        digests.append(digest_of(weights))
    return "Serving", digests


def _head(fleet, wish):
    return fleet.repos[wish.source.uri][-1]
