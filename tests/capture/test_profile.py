"""`overlapse profile` on gloo ranks, and on commands that leave what NCCL's tools would."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from made_traces import inspector_line
from overlapse import OverlapseError, TraceAnalysis, profile, profile_patterns
from overlapse.capture import passes, run, tools
from overlapse.capture.options import PATTERNS
from overlapse.capture.run import _PROGRAM
from overlapse.capture.unprofiled import Unprofiled
from overlapse.cli import main
from overlapse.core.machine import Machine
from overlapse.core.runs import unprofiled_beside
from overlapse.launch.wrap import exporting
from overlapse.traces.analysis import EXAMPLE
from overlapse.traces.read import read_trace
from processes import EXAMPLES, OVERLAPSE, torchrun, wait_until

JOB = [sys.executable, Path(__file__).with_name("profiled_job.py")]


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "SLURM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


def plugin(place, *names):
    """A file with the names by which overlapse tells a plugin's version. Nothing loads it."""
    path = Path("nccl", place)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\0".join([b"\x7fELF", *(name.encode() for name in names), b""]))
    return path.absolute()


@pytest.fixture
def _plugins(monkeypatch):
    home = "plugins/profiler/{0}/libnccl-profiler-{0}.so"
    plugin(home.format("inspector"), "ncclProfiler_v5", "NCCL_INSPECTOR_DUMP_COLL_RING_SIZE")
    plugin(home.format("example"), "ncclProfiler_v5", "ncclProfiler_v6")
    monkeypatch.setenv("NCCL_PATH", "nccl")


def names_in(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [event["name"] for event in sorted(events, key=lambda event: event.get("ts", 0))]


def steps_in(path):
    return [int(name.partition("#")[2]) for name in names_in(path) if "ProfilerStep#" in name]


def manifest(folder):
    return json.loads(Path(folder, "profile.json").read_text())


@pytest.mark.slow
def test_an_unchanged_script_is_recorded_for_the_steps_asked(capfd):
    command = torchrun(EXAMPLES / "train_ddp.py", "--steps=6", "--log-every=6")
    assert main(["profile", "--with=torch,debug", "--skip=2", "--", *command]) == 0
    out, err = capfd.readouterr()
    (folder,) = Path("runs").iterdir()
    assert out.startswith("step 6 loss") and len(out.splitlines()) == 1
    assert "debug captured nothing: the job's backend is not NCCL" in err
    assert {"profile.json", "torch", "report.html"} < set(os.listdir(folder))
    calls = pd.read_csv(folder / "collectives.csv")
    assert len(calls) >= 3 and calls["complete"].all() and (calls["busbw_gb_s"] > 0).all()
    assert manifest(folder)["finished"]
    traces = sorted((folder / "torch").iterdir())
    assert [path.name[:5] for path in traces] == ["rank0", "rank1"]
    for path in traces:
        assert steps_in(path) == [2, 3, 4]
        assert sum(name.startswith("Optimizer.step") for name in names_in(path)) == 3


def test_the_steps_after_a_recording_are_saved_early_and_up_to_a_limit(tmp_path):
    trace = tmp_path / "torch" / "rank0.json.gz"
    later, saved = Unprofiled(trace), []
    while not later.done:
        later.end_step()
        if (file := unprofiled_beside(trace)).exists():
            saved.append(len(json.loads(file.read_text())["step_us"]))
    assert saved == [8] * 56 + [64]


@pytest.mark.slow
def test_the_habits_of_a_real_job_are_seen_on_the_cpu():
    """How much each costs depends on the machine's load, so this counts them."""
    result = profile(
        torchrun(Path(__file__).with_name("wasteful_job.py")),
        out="run",
        skip=2,
        steps=2,
        report=False,
    )
    assert result.exit_status == 0 and "Without the profiler it took" in result.findings()[0]
    steps = pd.read_csv("run/steps.csv")
    assert steps[["rank", "step"]].to_numpy().tolist() == [[0, 2], [0, 3], [1, 2], [1, 3]]
    parts = steps[["compute_us", "transfer_us", "wait_us", "idle_us"]]
    assert list(parts.sum(axis=1)) == pytest.approx(list(steps["step_us"]), abs=0.01)
    assert (steps["compute_us"] > 0).all() and (steps.query("rank == 1")["idle_us"] > 0).all()
    late = result.analysis._causes._losses[1]
    counts = {cause: each[-1] for cause, each in late.counts.items()}
    assert counts["garbage collection"] >= 1 and min(late.lost["input"]) > 19_000
    expected = {"input": 2, "checkpoint": 1, "logging": 1, "unused parameters": 2}
    expected |= {"repeated reductions": 18, "small buckets": 19, "repeated gathers": 1}
    assert {cause: counts[cause] for cause in expected} == expected


def test_scripts_of_every_habit_are_recorded_or_told_why_not(capfd):
    modes = ["no-steps", "short", "cut", "marked", "own-profiler", "forking"]
    modes += ["from-meta", "from-meta-in-window", "from-meta-no-steps"]
    result = profile([*JOB, *modes], out="run")
    assert result.exit_status == 0
    traces = sorted(Path("run/torch").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert [steps_in(path) for path in traces] == [[], [3, 4], *[[3, 4, 5]] * 3, [3, 4]]
    assert [names_in(path).count("gloo:all_reduce") for path in traces] == [1, 1, 3, 3, 3, 1]
    assert "its own saw 8" in capfd.readouterr().out
    short, cut, own, swapped = result.problems()
    assert "replaced parameters in place" in swapped
    assert "ended after 2 steps" in short and "after 1 of 3" in cut and "of its own" in own


@pytest.mark.slow
def test_the_window_is_bounded_and_holds_whole_steps_in_every_job():
    modes = ["endless", "endless-in-window", "endless-first", "in-parts", "idle"]
    result = profile([*JOB, *modes], out="run")
    assert result.exit_status == 0
    traces = sorted(Path("run/torch").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert [steps_in(path) for path in traces] == [[], [3, 4], [3, 4, 5], [3, 4, 5]]
    assert names_in(traces[3]).count("gloo:all_reduce") == 3
    stepless, cut, idle, *_ = result.problems()
    assert "only its beginning" in stepless and "ended after 1 whole steps" in cut
    assert "no forward pass and no collective, and is not kept" in idle


@pytest.mark.slow
def test_a_recording_is_never_ended_within_an_operator():
    subprocess.run([*JOB, "cut-anywhere"], check=True)


@pytest.mark.slow
def test_a_recording_neither_outlives_its_window_nor_stands_in_the_scripts_way():
    modes = ["own-ranges", "own-warming-up", "own-before-the-group", "in-backward", "in-a-thread"]
    result = profile([*JOB, *modes], out="run")
    assert result.exit_status == 0
    first = min(Path("run/torch").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert steps_in(first) == [3, 4, 5]
    assert names_in(first).count("gloo:all_reduce") == 3
    assert "of its own" in result.problems()[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["collective", "transfer", "annotation", "lasting"])
def test_an_event_that_is_open_at_a_steps_end_corrupts_no_memory(monkeypatch, mode):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "16384")  # So that a late write crashes.
    result = profile(torchrun(Path(__file__).with_name("overlapping_job.py"), mode), out="run")
    assert result.exit_status == 0
    steps = [steps_in(path) for path in Path("run/torch").iterdir()]
    assert steps == [[3, 4, 5]] * (1 if mode == "lasting" else 2)
    assert any("stayed in flight" in text for text in result.problems()) == (mode == "lasting")


def test_a_job_runs_and_keeps_its_status_though_nothing_can_be_written(capfd):
    assert main(["profile", "--out=/proc/run", "--", "touch", "ran"]) == 0
    assert Path("ran").exists()
    said = capfd.readouterr().err
    assert "torch captured nothing: /proc/run could not be written to" in said
    assert "Captured" not in said


def test_two_jobs_with_one_folder_keep_their_captures_apart():
    waiting = "touch first; until [ -e second ]; do sleep 0.05; done; exit 3"
    with subprocess.Popen([*OVERLAPSE, "profile", "--out=run", "--", "sh", "-c", waiting]):
        wait_until(Path("first").exists)
        try:
            assert profile("true", out="run").out == Path("run/job-2").absolute()
        finally:
            Path("second").touch()
    assert [manifest(out)["outcome"]["exit_status"] for out in ("run", "run/job-2")] == [3, 0]


def test_a_job_under_a_policy_is_recorded_too():
    Path("empty.conf").touch()
    command = [*OVERLAPSE, "apply", "empty.conf", "--", *JOB, "marked"]
    profile(command, out="run", skip=0, steps=0)
    assert [steps_in(path) for path in Path("run/torch").iterdir()] == [list(range(10))]


@pytest.mark.slow
def test_every_pattern_runs_or_says_what_it_needs():
    """One launch for all, where `profile_patterns` makes one for each."""
    result = profile(torchrun(_PROGRAM, *PATTERNS), out="run", skip=0, steps=0)
    assert result.exit_status == 0
    names = names_in(min(Path("run/torch").iterdir()))
    assert {"gloo:send", "gloo:recv", "c10d::allreduce_coalesced_", "aten::mm"} <= set(names)
    assert "A new communicator" in result.findings()[0]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
@pytest.mark.slow
def test_patterns_under_mpirun(monkeypatch):
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")
    launcher = ["mpirun", "--oversubscribe", "-np", "2", sys.executable]
    assert main(["profile", "--pattern=ring", "--out=run", "--", *launcher]) == 0
    assert pd.read_csv("run/patterns.csv")["status"].tolist() == ["captured"]
    assert [steps_in(path) for path in Path("run/ring/torch").iterdir()] == [[3, 4, 5]] * 2

    words, _ = exporting(["mpirun", "a", ":", "b"], {}, ["X"])
    assert words == ["mpirun", "-x", "X", "a", ":", "-x", "X", "b"]
    listed = exporting(["mpirun", "a"], {"OMPI_MCA_mca_base_env_list": "Y"}, ["X"])
    assert listed == (["mpirun", "a"], {"OMPI_MCA_mca_base_env_list": "Y;X"})


def test_a_pattern_that_cannot_run_is_no_failure_and_one_that_breaks_is():
    table = profile_patterns("symmetric, streams", out="run")
    assert table[["pattern", "status", "note"]].values.tolist() == [
        ["streams", "unavailable", "it needs a GPU"],
        ["symmetric", "unavailable", "it needs a GPU"],
    ]
    assert main(["profile", "--pattern=ring,grouped", "--out=broken", "--", "false"]) == 1
    assert pd.read_csv("broken/patterns.csv")["status"].tolist() == ["failed"] * 2


def test_what_a_failed_job_left_is_analysed_and_can_be_again(capfd):
    Path("nccl.log").write_text(
        "h:1:1 [0] NCCL INFO NCCL version 2.30.7+cuda13.0\n"
        "h:1:1 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x1 recvbuff 0x1 count 1024 datatype 7 "
        "op 0 root 0 comm 0x2 [nranks=4] stream 0x3\n"
        "h:1:1 [0] NCCL INFO AllReduce: 4096 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..1}\n"
    )
    script = f"cp {EXAMPLE}/* run/torch; cp nccl.log run/debug; exit 3"
    assert main(["profile", "--with=debug,torch", "--out=run", "--", "sh", "-c", script]) == 3
    printed = capfd.readouterr().err
    assert "all_reduce of 4,096 bytes ran as ring/ll on 2 channels." in printed
    assert f"Workload: {Path('run/workload.json').absolute()}" in printed
    assert len(pd.read_csv("run/collectives.csv")) == 48
    assert pd.read_csv("run/debug.csv")["channels"].tolist() == [2]
    assert "The job failed with status 3." in Path("run/report.html").read_text()
    assert TraceAnalysis("run").problems() == TraceAnalysis().problems()

    before = manifest("run")
    assert main(["profile", "--from=run", "--no-report"]) == 0
    assert manifest("run") == before and "ring/ll on 2 channels" in capfd.readouterr().out
    shutil.rmtree("run/torch")
    assert main(["profile", "--from=run"]) == 2
    assert "run/torch does not exist" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 1, "finished": False}, "was killed, or is from an earlier overlapse"),
        ({"format": 2}, "it needs a newer overlapse"),
        ({"format": 1, "outcome": {"exit_status": "0"}}, "outcome.exit_status"),
    ],
)
def test_a_capture_that_cannot_be_analysed_again_says_why(capfd, fields, message):
    Path("profile.json").write_text(json.dumps(fields))
    assert main(["profile", "--from=."]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.usefixtures("_plugins")
@pytest.mark.parametrize(("ranks", "size_bytes"), [(2, 32), (3, None)])
def test_the_example_profilers_groups_are_counted_only_if_every_rank_wrote(ranks, size_bytes):
    for rank in range(2):
        given = {"Rank": rank, "CommHash": 7, "SeqNum": 0, "Count": 4, "Datatype": "ncclFloat32"}
        call = {"name": "AllGather", "cat": "COLL", "ph": "b", "pid": rank, "args": given}
        Path(f"trace_7_{rank}.json").write_text(json.dumps([call]))
    opened = f"NCCL INFO PROFILER/Plugin: init commName:  commHash: 7 nranks: {ranks} rank: 0"
    script = f'cp trace_* run/example; echo "{opened}" > "$NCCL_DEBUG_FILE"'
    result = profile(["sh", "-c", script], tools="example", out="run", report=False)
    (size,) = result.analysis.table("collectives")["size_bytes"]
    assert (None if pd.isna(size) else size) == size_bytes


@pytest.mark.usefixtures("_plugins")
def test_the_users_values_stand_and_a_failed_pass_ends_the_run(monkeypatch):
    monkeypatch.setenv("NCCL_INSPECTOR_DUMP_VERBOSE", "0")
    monkeypatch.setenv("NCCL_INSPECTOR_DUMP_DIR", "elsewhere")
    monkeypatch.setenv("SECRET", "kept out")
    refusal = "h:1:1 [0] NCCL INFO PROFILER/Plugin: /a/b.so: undefined symbol: cudaEventQuery"
    script = f'echo "{refusal}" > "$(dirname "$NCCL_DEBUG_FILE")/nccl-h-1.log"; exit 7'
    result = profile(["sh", "-c", script], tools=["example", "inspector"], out="run")
    assert (result.exit_status, result.captured) == (7, [])
    assert "example did not run" in result.problems()[1]
    assert result.problems()[2].endswith(refusal.partition("INFO ")[2])
    (only,) = manifest("run")["passes"]
    assert only["nccl_variables"]["NCCL_INSPECTOR_DUMP_VERBOSE"] == "0"
    assert only["nccl_variables"]["NCCL_INSPECTOR_DUMP_DIR"] == os.path.abspath("run/inspector")
    assert "kept out" not in Path("run/profile.json").read_text()


@pytest.mark.parametrize(
    ("place", "interface", "calls", "by_name"),
    [
        ("ext-profiler/example/libnccl-profiler.so", 4, "666", True),
        ("ext-profiler/example/libnccl-profiler-example.so", 5, "21", False),
        ("lib/libnccl-profiler-example.so", 6, "666", False),
    ],
)
def test_pools_fit_the_plugins_version_and_the_memory(
    monkeypatch, place, interface, calls, by_name
):
    monkeypatch.setattr(tools, "available_memory", lambda: 256 * 10**9)
    path = plugin(place, f"ncclProfiler_v{interface}")
    variables = tools.Plugin("example", "nccl").variables(Path("out"))
    assert variables["NCCL_PROFILE_COLL_POOL_SIZE"] == calls
    assert variables["NCCL_PROFILER_PLUGIN"] == (path.name if by_name else str(path))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "put the command after --"),
        ("--with nsys -- true", "unknown tool 'nsys'; choose from torch, inspector"),
        ("--with , -- true", "unknown tool ''"),
        ("--pattern tree", "unknown pattern 'tree'"),
        ("--steps -1 -- true", "steps must be a whole number"),
        ("--with inspector -- true", "run make in plugins/profiler/inspector"),
        ("--with inspector --nccl-path nccl -- true", "no libnccl-profiler-inspector.so under"),
        ("--with example --nccl-path nccl -- true", "is not a profiler plugin"),
        ("--with example --nccl-path missing -- true", "is not a folder"),
        ("--nccl-library missing.so -- true", "nccl_library: "),
        ("--out used -- true", "already holds torch"),
        ("--with debug --out logs -- true", "already holds debug.csv"),
        ("--out traced -- true", "already holds trace-analysis.json. Choose another folder."),
        ("--out study -- true", "report.html would be overwritten"),
        ("--out study/report.html -- true", "Not a directory"),
        ("--out new -- ./missing", "cannot run './missing'"),
        ("--from used", "used is not from overlapse profile: it has no profile.json"),
        ("--from empty", "profile.json is damaged or not from overlapse"),
        ("--from empty --out new", "leave out --out"),
        ("--from empty -- true", "leave out --out and what to run"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(capfd, words, message):
    plugin("libnccl-profiler-example.so")
    taken = "used/torch/rank0.json study/report.html logs/debug.csv traced/trace-analysis.json"
    for path in map(Path, [*taken.split(), "empty/profile.json"]):
        path.parent.mkdir(parents=True)
        path.touch()
    before = sorted(Path().rglob("*"))
    assert main(["profile", *words.split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert sorted(Path().rglob("*")) == before


def slurm_task(number, step=0):
    names = ("JOB_ID", "STEP_ID", "PROCID", "STEP_NUM_TASKS")
    return {f"SLURM_{name}": str(n) for name, n in zip(names, (9, step, number, 2), strict=True)}


@pytest.mark.usefixtures("_plugins")
def test_the_tasks_of_one_srun_keep_step_and_the_first_analyses_for_all(monkeypatch):
    for rank in range(2):
        Path(f"{rank}.log").write_text(inspector_line(rank, 0, 10 + rank))
    script = """
        [ $SLURM_PROCID = 1 ] && sleep 0.5
        echo "${NCCL_PROFILER_PLUGIN##*-}" >> order
        [ -z "$NCCL_INSPECTOR_DUMP_DIR" ] || cp $SLURM_PROCID.log "$NCCL_INSPECTOR_DUMP_DIR"
    """
    command = [*OVERLAPSE, "profile", "--with=inspector,example", "--no-report", "--", "sh", "-c"]
    tasks = [subprocess.Popen([*command, script], env=os.environ | slurm_task(n)) for n in range(2)]
    assert [task.wait() for task in tasks] == [0, 0]
    assert Path("order").read_text().split() == ["inspector.so"] * 2 + ["example.so"] * 2
    calls = pd.read_csv("runs/slurm-9.0/collectives.csv")
    assert calls[["ranks_seen", "time_us"]].values.tolist() == [[2, 10]]

    for name, value in slurm_task(0).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(OverlapseError, match="already holds"):  # The same launch, a second time.
        profile("true", out="runs/slurm-9.0")
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    monkeypatch.setattr(passes, "_ABSENT_SECONDS", 0)
    assert profile("true", out="runs/slurm-9.0").out.name == "job-9"
    assert "All nodes must share that folder" in profile("true").problems()[0]


@pytest.mark.usefixtures("_plugins")
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGINT), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM)],
)
def test_a_signal_reaches_the_command_once_and_no_pass_follows(send, number):
    script = f"""
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
time.sleep(0.2)
open("ready", "w").close()
signal.sigwait([{number:d}])
print("twice" if signal.sigtimedwait([{number:d}], 0.7) else "once")
"""
    words = ["profile", "--with=inspector,example", "--out=run", "--", sys.executable, "-c", script]
    with subprocess.Popen([*OVERLAPSE, *words], stdout=subprocess.PIPE, process_group=0) as process:
        wait_until(Path("ready").exists)
        send(process.pid, number)
        assert process.stdout.read() == b"once\n"
    assert len(manifest("run")["passes"]) == 1


def test_inspectors_size_for_uint8_is_recovered():
    Path("log").write_text(inspector_line(0, 0, 5, size=2**64 - 4096))
    assert read_trace(Path("log")).call_kinds[0].input_bytes == 4096


def test_calls_that_the_example_profiler_dropped_are_counted():
    api = {"cat": "COLL_API", "ph": "b", "args": {}}
    call = {"name": "AllReduce", "cat": "COLL", "ph": "b", "args": {"Rank": 0, "CommHash": 1}}
    Path("trace").write_text(json.dumps([api, call, call, api, api]))
    assert "dropped 2 of 3 calls" in read_trace(Path("trace")).notes[0]


def test_a_spreadsheet_finds_no_formula_among_the_patterns():
    profile_patterns("ring", launcher="false", out="run;=1+1")
    assert pd.read_csv("run;=1+1/patterns.csv")["folder"][0].endswith("run;'=1+1/ring")


def test_a_users_own_trace_may_be_called_profile_json():
    Path("profile.json").write_bytes((EXAMPLE / "rank0.json.gz").read_bytes())
    assert len(TraceAnalysis(".").table("ranks")) == 1


@pytest.mark.parametrize("launcher", [None, "false"])
def test_symmetric_memory_is_never_started_on_a_shared_gpu(monkeypatch, launcher):
    shared = Machine(backend="nccl", ranks=2, gpu="H200", sharing="memory", channel_cap=32)
    monkeypatch.setattr(run, "shared_gpu", lambda *_: shared)
    ((_, status, _, note, _),) = profile_patterns("symmetric", launcher=launcher, out="run").values
    assert (status, os.listdir("run")) == ("unavailable", ["patterns.csv"])
    assert "a GPU for each rank" in note
