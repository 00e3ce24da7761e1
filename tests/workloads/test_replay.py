"""Replaying and tuning workloads on gloo ranks."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from overlapse import IterationProxy, OverlapseError, TraceAnalysis, Tuning, read_policy, run_study
from overlapse.core.files import read_lines
from overlapse.core.machine import Machine
from overlapse.core.runs import Run
from overlapse.launch.tasks import launch
from overlapse.traces.analysis import EXAMPLE
from overlapse.workloads.workload import program_of
from overlapse.workloads.workload_file import write_workload
from workloads.made_workloads import call, exchange, two_ranks, with_every_call


def record_calls(rank, shape, seed=0):
    """Runs in each rank: what torch's own profiler sees of a replayed step."""
    import torch

    from overlapse.plugin.settings import Policy
    from overlapse.study.iteration_in_ranks import step_of
    from overlapse.study.parameters import StepParameters

    step = step_of(rank, StepParameters(), shape)[0].arm(Policy()).step
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [e.name for e in events if e.name.startswith(("c10d::", "aten::mm"))]
    sizes = [e.input_shapes[0] for e in events if e.name == "gloo:all_reduce"]
    rank.once("seen", lambda: rank.from_all({"names": names, "sizes": sizes}))


@pytest.mark.slow
def test_four_ranks_make_the_calls_of_the_sample_in_its_order(tmp_path):
    workload = TraceAnalysis().workload()
    shape, samples = {"shape": dataclasses.asdict(workload)}, tmp_path / "samples.jsonl"
    launch(Machine(backend="gloo", ranks=4), "workloads.test_replay:record_calls", shape, samples)
    torch_names = {
        "all_gather": "_allgather_base_",
        "reduce_scatter": "_reduce_scatter_base_",
        "all_reduce": "allreduce_",
        "all_to_all": "alltoall_base_",
        "broadcast": "broadcast_",
    }
    for rank, seen in enumerate(read_lines(samples)[-1]["rows"]):
        calls = program_of(workload, rank).calls()
        meant = [torch_names.get(c.collective, "recv_" if rank % 2 else "send") for c in calls]
        assert [n.removeprefix("c10d::") for n in seen["names"] if n != "aten::mm"] == meant
        assert "aten::mm" in seen["names"][1:-5]
        assert seen["sizes"][-2:] == [[2**20], [1]]


@pytest.mark.slow
def test_the_notebooks_replay_and_tune_a_workload_and_redraw_without_it(tmp_path):
    workload = dataclasses.replace(with_every_call(2**16), traced_us=5e6, hardware="a slow GPU")
    write_workload(file := tmp_path / "workload.json", workload)
    effort = {"workload": str(file), "blocks": 4, "block_ms": 10, "search_seconds": 0.1}
    out = run_study(["iteration-proxy", "tuner"], parameters=effort, out=tmp_path / "run")

    settings = pd.read_csv(out / "iteration-proxy/settings.csv")
    assert set(settings["setting"]) == {"default", "128 KiB buckets", "256 KiB buckets"}
    for part in ("iteration-proxy", "tuner"):
        replay = pd.read_csv(out / part / "replay.csv")
        assert list(replay["traced_ms"]) == [5000, 2.8] and (replay["replay_ms"] > 0.4).all()
        assert (out / part / "replay.png").exists()
    assert (out / "policy.conf").exists()
    assert "the traced one took 5000.00 ms" in (out / "report.html").read_text()

    write_workload(file, with_every_call(2**17))
    with pytest.raises(OverlapseError, match="which has changed since"):
        Tuning(**effort, out=out)
    file.unlink()
    redrawn = Tuning(from_run=out, out=tmp_path / "redrawn")
    redrawn.measure()
    assert "too far off" in " ".join(redrawn.findings())
    assert "too far off" in (out / "report.html").read_text().partition("<dl")[0]


@pytest.mark.parametrize(
    ("workload", "more", "cause"),
    [
        (two_ranks([call(1)]), {"ranks": 4}, "a step of 2 ranks"),
        (two_ranks([call(1)]), {"size": "1MiB"}, "has no layers"),
        (two_ranks(exchange(1, True), exchange(0, True)), {}, "nothing to tune"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_any_rank_starts(workload, more, cause, tmp_path):
    write_workload(tmp_path / "w.json", workload)
    with pytest.raises(OverlapseError, match=cause):
        IterationProxy(workload=tmp_path / "w.json", out=tmp_path / "run", **more)
    assert not (tmp_path / "run").exists()


def test_a_trace_is_no_workload(tmp_path):
    trace = shutil.copy(EXAMPLE / "rank0.json.gz", tmp_path)
    with pytest.raises(OverlapseError, match="`overlapse trace` writes one"):
        Tuning(workload=trace)


@pytest.mark.parametrize(("speedup", "offered"), [(1.0, True), (0.8, False), (1.2, False)])
def test_a_winner_that_only_tied_on_the_replay_is_offered_for_the_job(tmp_path, speedup, offered):
    run = Run(shutil.copytree(Path(__file__).parents[1] / "data/stored/1/study", tmp_path / "run"))
    run.record("tuner", parameters={"workload": "gone.json"})
    winner = "allreduce,1MiB,2MiB,any,any,4,1,2"
    records = [
        *(r for r in read_lines(run.samples_file("tuner")) if "search" in r["key"]),
        {"key": "workload", "rows": [dataclasses.asdict(with_every_call(2**16))]},
        {"key": "choice", "rows": [{"policy": winner, "calls": []}]},
    ]
    for stage, number in itertools.product(("confirm", "verify")[: 1 + (speedup > 1)], range(6)):
        times = {"default": 10, "default again": 10, "compute alone": 5}
        times["policy"] = (10 + 0.1 * (-1) ** number) / speedup
        rows = [{"setting": name, "steps": 1, "step_ms": ms} for name, ms in times.items()]
        records.append({"key": f"{stage} {number}", "rows": rows})
    run.samples_file("tuner").write_text("".join(json.dumps(r) + "\n" for r in records))

    tuning = Tuning(from_run=run.path, out=tmp_path / "again")
    assert ("tuner/candidate.conf" in (tuning.save() / "report.html").read_text()) == offered
    assert read_policy(tuning.out / "tuner/candidate.conf").rules[0].setting.channels == 4
    assert bool(read_policy(tuning.out / "policy.conf").rules) == (speedup > 1)
