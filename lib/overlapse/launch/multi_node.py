"""Ranks spread over the nodes of an allocation, as the launcher sees them."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from overlapse.core.errors import LaunchError, OverlapseError
from overlapse.core.files import write_whole
from overlapse.core.machine import Machine
from overlapse.launch.agent import Agent, Message, addresses, agents_of
from overlapse.launch.allocation import Allocation, current_allocation
from overlapse.launch.detect import choose, detect, library_file, remembered
from overlapse.launch.torchrun import Seat, blame_failure, tail
from overlapse.ranks.job import Job

# The node whose rank died may not be the first to end, and only its torchrun knows how it died.
_GRACE_SECONDS = 5


def detect_all(
    backend: str = "auto",
    ranks: int | None = None,
    nccl_library: str | None = None,
    mps: bool = True,
) -> Machine:
    """As `detect`, but over every node where this process is part of an allocation."""
    allocation = current_allocation()
    if allocation is None or allocation.nodes == 1:
        return detect(backend, ranks, nccl_library, mps)
    check_fit(ranks, allocation.nodes)
    library = None if nccl_library is None else library_file(nccl_library)
    key = f"job {allocation.job}, {library}"
    by_node = remembered(key, lambda: _probe_all(allocation, library))
    return choose_all(by_node, backend, ranks, library)


def check_fit(ranks: int | None, nodes: int, gpus: int = 0) -> None:
    """`gpus` are those of each node, if ranks need them. Ranks can share a single one."""
    if ranks and ranks % nodes:
        raise OverlapseError(
            f"{ranks} ranks do not divide among {nodes} nodes. ranks counts those of all nodes."
        )
    if ranks and ranks > nodes * gpus > 1:
        raise OverlapseError(
            f"{ranks} ranks do not fit on {nodes * gpus} GPUs. Ask for fewer ranks or more GPUs."
        )


def choose_all(
    by_node: dict[str, Any], backend: str, ranks: int | None, library: str | None
) -> Machine:
    """Decide from what was found on each node. Ranks on several nodes never share a GPU."""
    nodes, first = len(by_node), next(iter(by_node.values()))
    facts: dict[str, Callable[[dict[str, Any]], Any]] = {
        "overlapse": lambda found: found["overlapse"],
        "torch": lambda found: found["torch"],
    }
    if backend != "gloo":
        facts["NCCL"] = lambda found: found["nccl"]
        facts["GPU"] = lambda found: found["gpus"][0]["name"] if found["gpus"] else "none"
    if backend != "gloo" and not ranks:
        facts["number of GPUs"] = lambda found: len(found["gpus"])
    for what, fact in facts.items():
        holders = {fact(found): found["host"] for found in reversed(by_node.values())}
        if len(holders) > 1:
            sides = "; ".join(f"{host}: {value}" for value, host in reversed(holders.items()))
            raise OverlapseError(
                f"the nodes differ in their {what} ({sides}). Ask for identical nodes."
            )
    machine = choose(first, backend, 1, library, mps=False)
    if machine.backend == "gloo":
        return dataclasses.replace(machine, nodes=nodes, ranks=ranks or 2 * nodes)
    gpus = min(len(found["gpus"]) for found in by_node.values())
    check_fit(ranks, nodes, gpus)
    return dataclasses.replace(machine, nodes=nodes, ranks=ranks or nodes * gpus, mps=False)


def _probe_all(allocation: Allocation, library: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="overlapse-") as folder:
        log_file, by_node = Path(folder, "nodes.log"), {}
        with agents_of(allocation, log_file) as agents:
            for agent in agents:
                agent.link.send(do="probe", library=library)
            for node, agent in enumerate(agents):
                answer = agent.link.receive(330) or {}  # Longer than the agent waits for torch.
                if "found" not in answer:
                    raise LaunchError(_lost(agent, answer, log_file))
                by_node[str(node)] = answer["found"] | {"host": agent.host}
    return by_node


def _lost(agent: Agent, last_words: Message, log_file: Path) -> str:
    if "error" in last_words:
        return f"on {agent.host}, {last_words['error']}"
    return f"the connection to {agent.host} was lost.\n{tail(log_file)}".strip()


class SpreadRanks:
    """Copies what the agents report into the job's folders, as if the ranks had written it."""

    def __init__(self, job: Job, agents: list[Agent], log_file: Path) -> None:
        self.job, self._agents, self._log_file = job, agents, log_file
        self._said: list[Message] = [{} for _ in agents]
        self._failed: dict[int, float] = {}  # From node to time, the earliest first.

    @property
    def variables(self) -> dict[str, str]:
        return dict(self._said[0]["variables"])

    def running(self) -> bool:
        self._listen()
        overdue = any(time.monotonic() - at > _GRACE_SECONDS for at in self._failed.values())
        return not overdue and not all(agent.link.closed for agent in self._agents)

    def failure(self) -> str | None:
        silent = [node for node in self._failed if "status" not in self._said[node]]
        if silent:
            node = min(silent, key=lambda node: "error" not in self._said[node])
            return _lost(self._agents[node], self._said[node], self._log_file)
        return blame_failure(self.job, next(iter(self._failed))) if self._failed else None

    def dump_stacks(self) -> list[int]:
        self._ask("dump stacks", "stopped", 10)
        return [rank for said in self._said for rank in said.get("stopped", [])]

    def stop(self) -> None:
        self._ask("stop", "status", 20)

    def _ask(self, order: str, answer: str, seconds: float) -> None:
        for agent in self._agents:
            agent.link.send(do=order)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(
            answer in said or agent.link.closed
            for agent, said in zip(self._agents, self._said, strict=True)
        ):
            time.sleep(0.05)
            self._listen()

    def _listen(self) -> None:
        for node, (agent, said) in enumerate(zip(self._agents, self._said, strict=True)):
            while message := agent.link.receive(0):
                for name, text in message.pop("files", {}).items():
                    write_whole(Path(self.job.scratch, name), text)
                for name, text in message.pop("logs", {}).items():
                    with Path(self.job.logs, name).open("a", encoding="utf-8") as log:
                        log.write(text)
                said |= message
            if agent.link.closed and said.get("status") != 0:
                self._failed.setdefault(node, time.monotonic())


@contextlib.contextmanager
def spread_ranks(job: Job, policy_file: Path | None, tuned: bool) -> Iterator[SpreadRanks]:
    """Start the ranks of every node. Each builds its own plugin, and is sent the policy."""
    allocation = current_allocation()
    if allocation is None or allocation.nodes != job.machine.nodes:
        raise OverlapseError(f"ranks on {job.machine.nodes} nodes need an allocation of that many")
    for pattern in ("torchrun*.log", "nccl-rank*.log"):
        for earlier in Path(job.logs).glob(pattern):
            earlier.unlink()
    log_file = Path(job.logs, "nodes.log")
    policy = policy_file and {"name": str(policy_file), "hex": policy_file.read_bytes().hex()}
    with agents_of(allocation, log_file) as agents:
        job = dataclasses.replace(job, hosts=[agent.host for agent in agents])
        where = addresses(agents)
        for node, agent in enumerate(agents):
            agent.link.send(
                do="launch",
                job=dataclasses.asdict(job),
                seat=Seat(node, where[node], where[0], agents[0].free_port),
                tuned=tuned,
                policy=policy,
            )
        ranks = SpreadRanks(job, agents, log_file)
        try:
            yield ranks
        finally:
            ranks.stop()
