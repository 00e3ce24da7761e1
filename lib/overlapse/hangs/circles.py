"""Finding ranks that wait for each other, in a graph of ranks and the calls that they are in."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from overlapse.hangs.waits import Meeting, Waits

_Node = int | Meeting


def circles(waits: Waits, causes: Iterable[_Node]) -> Iterator[list[int]]:
    """The circles from which no wait leads out, and none to one of the known causes."""
    explained = _reach(causes, _reversed(waits.of))
    blocking = {rank: waits.blocking(rank) for rank in waits.of if rank not in explained}
    backwards = _reversed(blocking)

    def forwards(node: _Node) -> Iterable[_Node]:
        return blocking.get(node, ()) if isinstance(node, int) else node.awaited

    for start in blocking:
        while start not in explained:
            ahead = [node for node in _reach([start], forwards) if isinstance(node, int)]
            behind = _reach([start], backwards)
            beyond = [rank for rank in ahead if rank not in behind]
            if not beyond and len(ahead) > 1:
                yield sorted(ahead)
            if beyond and beyond[-1] not in explained:
                start = beyond[-1]
            else:
                explained |= behind


def _reversed(meetings: dict[int, list[Meeting]]) -> Callable[[_Node], Collection[_Node]]:
    """For a rank, the calls that await it. For a call, the ranks that wait in it."""
    waiters: dict[_Node, list[_Node]] = defaultdict(list)
    for rank, own in meetings.items():
        for meeting in own:
            waiters[meeting].append(rank)
    for meeting in [node for node in waiters if isinstance(node, Meeting)]:
        for rank in meeting.awaited:
            waiters[rank].append(meeting)
    return lambda node: waiters.get(node, ())


def _reach(
    starts: Iterable[_Node], following: Callable[[_Node], Iterable[_Node]]
) -> dict[_Node, None]:
    """The nodes that can be reached, the nearest first."""
    found = dict.fromkeys(starts)
    for node in (queue := list(found)):
        for other in following(node):
            if other not in found:
                found[other] = None
                queue.append(other)
    return found
