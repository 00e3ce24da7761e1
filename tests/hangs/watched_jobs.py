"""Run under `overlapse watch`: the hang benchmark's jobs side by side, with one import of torch.

    watched_jobs.py FOLDER "NAME NODES ARGUMENT..."...

Each job's output goes to FOLDER/NAME/output. Its ranks find no watcher under the names that they
are given, so they start their own, as they do on a node where no overlapse runs.
"""

import functools
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks/jobs"))
import hanging

VARIABLE = "_OVERLAPSE_WATCH"


def own_watcher():
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_watcher = "watch.node" in " ".join(process.info["cmdline"] or [])
        if is_watcher and (process.info["environ"] or {}).get(VARIABLE) == os.environ[VARIABLE]:
            return process
    return None


def save_without_watcher():
    """A pause, during which the watcher of this rank's node is killed."""
    while not (watcher := own_watcher()).net_connections():
        time.sleep(0.1)
    time.sleep(1)
    watcher.kill()
    time.sleep(3)


hanging.STOPS["lose_watcher"] = save_without_watcher


def on_its_node(folder, nodes, rank, arguments):
    watch, each = json.loads(os.environ[VARIABLE]), arguments.fork // nodes
    watch |= {"name": f"{watch['name']}-{folder.name}-{rank // each}", "out": str(folder)}
    watch["kill"] = not {*arguments.kinds} <= {*hanging.PAUSES, "everyone", "nap"}
    os.environ.update({VARIABLE: json.dumps(watch), "LOCAL_WORLD_SIZE": str(each)})
    hanging.train(rank, arguments)


def job(folder, nodes, *words):
    """It ends with the last process that writes to its output, which is a watcher."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        hanging.forked(hanging.parsed(words), functools.partial(on_its_node, folder, int(nodes)))
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        output = pipe.read()
    folder.mkdir(exist_ok=True)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (folder / "output").write_text(f"{output}status {status}\n")


if __name__ == "__main__":
    hanging.import_for_forks()
    for name, *words in map(str.split, sys.argv[2:]):
        arguments = Path(sys.argv[1], name), *words
        multiprocessing.get_context("fork").Process(target=job, args=arguments).start()
