"""What a client's key lets it see: the bases, and its own namespaces' adapters."""

from lorafleet_fleet.serving.web import ApiError
from lorafleet_router.directory import Directory
from lorafleet_router.table import Destination


def sees(namespaces: frozenset[str] | None, to: Destination) -> bool:
    return namespaces is None or to.namespace is None or to.namespace in namespaces


def require(directory: Directory, name: str, namespaces: frozenset[str] | None) -> None:
    """A name that the key may not see is refused just as one that does not exist."""
    if namespaces is None or ((to := directory.table.get(name)) and sees(namespaces, to)):
        return
    if not directory.ready:
        raise ApiError(503, "not_ready", "The router has yet to list the cluster.")
    raise ApiError.no_model(name, directory.why_not(name, namespaces))
