"""A gloo job with subgroups, in which one rank goes wrong or takes a long pause. For CPUs only.

    torchrun --nproc-per-node 4 hanging.py KIND RANK
    python hanging.py KIND RANK --fork 4

A kind is a function in STOPS, ENDS or PAUSES, or a word that `calls` or `train` looks for.

Each step calls a group of pairs, a group of every second rank, a ring of sends, and DDP over all.
"""

import argparse
import datetime
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

STEPS, WRONG_STEP = 12, 6


def sleep() -> None:
    time.sleep(3600)


def lock() -> None:
    with (held := threading.Lock()):
        held.acquire()


def spin() -> None:
    while True:
        pass


def gil() -> None:
    re.fullmatch(r"(a+)+b", "a" * 64)


def gil_in_thread() -> None:
    (thread := threading.Thread(target=gil, daemon=True)).start()
    thread.join()


def stop() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def error() -> None:
    raise ValueError("no such token: hunter2")


def leave() -> None:
    sys.exit(0)


def loader() -> None:
    rank = os.getpid()

    class Stuck(torch.utils.data.IterableDataset):
        def __iter__(self):
            while os.getppid() == rank:
                time.sleep(1)
            os._exit(1)

    next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=1)))


def writing(end: float) -> None:
    """No name here says that this is a checkpoint."""
    with tempfile.TemporaryFile() as file:
        while time.monotonic() < end:
            file.seek(0)
            torch.save(torch.ones(2**18), file)
            time.sleep(0.05)


def save_checkpoint(end: float) -> None:
    """As when a remote store is slow to answer."""
    time.sleep(end - time.monotonic())


@torch.no_grad()
def scoring(end: float) -> None:
    """No name here says that this is an evaluation."""
    x = torch.randn(256, 256)
    while time.monotonic() < end:
        (x @ x).relu().sum()


def tracing(end: float) -> None:
    while time.monotonic() < end:
        torch.compiler.reset()
        torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(torch.ones(4))


def child(end: float) -> None:
    """As when a compiler builds an extension."""
    work = f"import time\nwhile time.monotonic() < {end}: pass"
    subprocess.run([sys.executable, "-S", "-c", work], check=True)


def nap(end: float) -> None:
    time.sleep(end - time.monotonic())


STOPS = {f.__name__: f for f in (sleep, lock, spin, gil, gil_in_thread, stop, loader)}
ENDS = {f.__name__: f for f in (kill, error, leave)}
PAUSES = {f.__name__: f for f in (writing, save_checkpoint, scoring, tracing, child)}


def calls(wrong: str, pair: dist.ProcessGroup, stride: dist.ProcessGroup) -> None:
    rank, ranks, x = dist.get_rank(), dist.get_world_size(), torch.ones(64)
    dist.all_reduce(x, group=pair)
    if wrong not in ("skip", "order"):
        dist.all_reduce(x, group=stride)
    if wrong == "extra":
        dist.all_reduce(x, group=pair)
    if wrong == "operation":
        dist.broadcast(x, (rank + 1) % ranks)
    else:
        dist.all_reduce(x[:8] if wrong == "size" else x)
    if wrong == "order":
        dist.all_reduce(x, group=stride)
    sent = [] if wrong == "send" else [dist.isend(x, (rank + 1) % ranks)]
    dist.recv(torch.empty(64), (rank - 1) % ranks)
    for work in sent:
        work.wait()


def train(rank: int, arguments: argparse.Namespace) -> None:
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=arguments.timeout))
    ranks = dist.get_world_size()
    pair, _ = dist.new_subgroups(2)
    stride, _ = dist.new_subgroups_by_enumeration([list(range(n, ranks, 2)) for n in (0, 1)])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(STEPS):
        kinds = (
            dict(zip(arguments.ranks, arguments.kinds, strict=True)) if step == WRONG_STEP else {}
        )
        wrong = "nap" if "everyone" in kinds.values() else kinds.get(rank, "")
        if wrong:
            os.write(1, f"rank {rank} begins at {time.time()}\n".encode())
        if wrong in STOPS | ENDS:
            (STOPS | ENDS)[wrong]()
        elif wrong in PAUSES or wrong == "nap":
            PAUSES.get(wrong, nap)(time.monotonic() + arguments.pause)
        elif "new_group" in kinds.values() and not wrong:
            dist.new_group()
        calls(wrong, pair, stride)
        model(torch.randn(8, 64)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


def forked(arguments: argparse.Namespace, task: Callable[..., None] = train) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    os.environ.update(WORLD_SIZE=str(arguments.fork), TORCHELASTIC_USE_AGENT_STORE="True")
    torch.multiprocessing.start_processes(task, [arguments], arguments.fork, start_method="fork")


def import_for_forks() -> None:
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)]).step()


def parsed(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", type=lambda text: text.split(","))
    parser.add_argument("ranks", type=lambda text: list(map(int, text.split(","))))
    parser.add_argument("--pause", type=float, default=10, help="seconds")
    parser.add_argument("--timeout", type=float, default=600, help="gloo's, in seconds")
    parser.add_argument("--fork", type=int, help="start so many ranks, with one import of torch")
    return parser.parse_args(words)


if __name__ == "__main__":
    if (given := parsed(sys.argv[1:])).fork:
        import_for_forks()
        forked(given)
    else:
        train(int(os.environ["RANK"]), given)
