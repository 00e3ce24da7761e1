"""What `--on` checks and writes before anything is submitted or rented."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overlapse import OverlapseError
from overlapse.cli import main
from overlapse.core.runs import Run
from overlapse.launch.agent import Agent, addresses
from overlapse.launch.allocation import current_allocation
from overlapse.launch.multi_node import choose_all
from overlapse.launch.slurm.script import Batch, Resources
from overlapse.study.notebooks import STUDY, find_notebook, init


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The commands set handlers of their own.


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --nodes 2", "--nodes needs --on slurm or --on modal"),
        ("run --dry-run", "--dry-run needs --on slurm or --on modal"),
        ("run --on slurm --gpu H200", "--gpu needs --on modal"),
        ("run --on modal --partition gpu", "--partition needs --on slurm"),
        ("run --on slurm --from old", "redrawing a run measures nothing"),
        ("run --on slurm --nodes 0", "--nodes must be a whole number"),
        ("run --on slurm --gpus-per-node many", "--gpus-per-node must be like 8 or a100:8"),
        ("run --on slurm --nodes 2 --ranks 3", "3 ranks do not divide among 2 nodes"),
        ("run --on slurm --nodes 2 --ranks 6", "6 ranks do not fit on 4 GPUs"),
        ("run --on slurm --sbatch qos=high", "Write it as in --sbatch=--qos=high"),
        ("run --on slurm --sbatch=--output=x", "overlapse must control sbatch's --output"),
        ("run --on slurm --out a\\b", "cannot take a backslash or a line break"),
        ("run --on slurm -p blcks 4", "Did you mean 'blocks'?"),
        ("run --on modal -p blcks 4", "Did you mean 'blocks'?"),
        ("run --on modal --gpu L4:2 --ranks 4", "4 ranks do not fit on 2 GPUs"),
        ("run --on modal --nccl-library nowhere.so", "nowhere.so is not a libnccl.so.2"),
        ("run tuner --on modal -p workload nowhere.json", "nowhere.json"),
        ("run baseline --on modal -p paths a.txt", "baseline would only read files"),
        ("run regressors --on slurm", "regressors would only read files"),
        ("sample --nodes 2 p2p", "--nodes needs --on slurm"),
        ("sample --on slurm nothing", "nothing is neither a file"),
        ("sample --on slurm --plan --nodes 1 --gpus-per-node 1", "no topology of the plan fits"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_made(tmp_path, capsys, line, message):
    # The dry run keeps a check that has gone missing from reaching any cluster.
    assert main([*line.split(), *["--dry-run"] * ("--on" in line)]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("place", ["slurm", "modal"])
def test_a_folder_of_other_samples_is_refused_before_the_wait(capsys, place):
    parameters = {"blocks": 6, "backend": "nccl", "ranks": 2, "max_size": 2**28}
    Run.writable("old").record(
        "baseline", status="unfinished", hardware="", machine={}, parameters=parameters
    )
    command = ["run", "baseline", "--on", place, "--out", "old", "--dry-run", "-p", "blocks"]
    assert main([*command, "6"]) == 0
    assert main([*command, "7"]) == 2
    assert "already holds a baseline run with blocks 6, not 7. " in capsys.readouterr().err


def test_a_dry_run_prints_the_script_or_the_rent(tmp_path, capsys):
    line = "run tuner --on slurm --nodes 4 --gpus-per-node h100:8 --account lab --time 2:00:00"
    assert main([*line.split(), "--sbatch=--cpus-per-gpu=12", "--dry-run"]) == 0
    script = capsys.readouterr().out
    for flag in ("nodes=4", "gpus-per-node=h100:8", "account=lab", "time=2:00:00", "requeue"):
        assert f"\n#SBATCH --{flag}\n" in script
    assert "--cpus-per-task" not in script and " -p ranks 32 " in script

    assert main(["run", "--on", "modal", "--gpu", "H100:8", "--dry-run"]) == 0
    rent = capsys.readouterr().out
    assert "would rent 8 x H100 and 18 cores for at most 1:00:00 (8 GPU-hours)" in rent
    assert "may serve H100 as an H200" in rent
    assert list(tmp_path.iterdir()) == []


def dry_run(capsys, *words):
    assert main([*words, "--on", "slurm", "--dry-run"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        ("--gpus-per-node 0 --sbatch=--gres=gpu:8", 32),
        ("--sbatch=--gres=gpu:h100:8", 32),
        ("--sbatch=--gres=nvme:100,gpu:1g.5gb:2,gpu:3090:1,gpumem:40", 12),
        ("--sbatch=--gres=gpu:h100", 4),
        ("--nodes 2 --sbatch=--gpus=a100:16", 32),
        ("--sbatch=--gpus-per-task=4", 16),
        ("--sbatch=--tres-per-task=gres/gpu=4", 16),
        ("--gpus-per-node 0 --ranks 8 -p backend gloo", 8),
        ("--sbatch=--gres=gpu:8 --sbatch=--cpus-per-task=6", 6),
        ("--sbatch=--gres=gpu:8 --sbatch=--cpus-per-gpu=6", None),
        ("--sbatch=--tres-per-task=gres/gpu:8,cpu=6", None),
    ],
)
def test_cores_follow_the_gpus_however_they_are_asked_for(capsys, options, cores):
    script = dry_run(capsys, "run", "baseline", *options.split())
    assert re.findall(r"--cpus-per-task=(\d+)", script) == ([str(cores)] if cores else [])
    assert "--gpus-per-node" not in script


def test_a_sites_own_request_for_gpus_sets_the_ranks_and_limits_the_plan(capsys, monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:4")
    assert " -p ranks 8 " in dry_run(capsys, "run", "baseline", "--nodes=2")
    plan = dry_run(capsys, "sample", "--plan")
    assert "overlapse-1x4" in plan and "overlapse-1x8" not in plan


def test_a_shown_script_holds_no_secret_yet_tells_jobs_apart(capsys, monkeypatch):
    def shown(setup="export A=s3cr3t", export="B=s3cr3t", site="s3cr3t"):
        monkeypatch.setenv("NCCL_SITE", site)
        options = ["--setup", setup, f"--sbatch=--export=ALL,{export}", "--sbatch=--qos=high"]
        return dry_run(capsys, "run", "baseline", *options)

    assert "s3cr3t" not in shown() and "\n#SBATCH --qos=high\n" in shown()
    assert len({shown(), shown(), shown(setup="a"), shown(export="B=b"), shown(site="c")}) == 4
    harmless = "module load cuda/13.0 && source ~/env/bin/activate; export NCCL_ALGO=Tree"
    assert f"eval '{harmless}'" in shown(setup=harmless)


def test_the_plan_has_a_job_for_each_topology_and_p2p_only_on_two_ranks(capsys):
    assert main(["sample", "--plan", "--parts", "3", "--on", "slurm", "--dry-run"]) == 0
    scripts = capsys.readouterr().out.split("#!/bin/bash")[1:]
    topologies = [(1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4)]
    for script, (nodes, gpus) in zip(scripts, topologies, strict=True):
        for words in (
            f"--nodes={nodes}\n",
            f"--gpus-per-node={gpus}\n",
            f"--ranks={nodes * gpus} ",
        ):
            assert words in script
        assert "--array=1-3\n" in script and (" p2p " in script) == (nodes * gpus == 2)


@settings(max_examples=25)
@given(
    st.lists(st.text(st.sampled_from("a '\"\\$`(){}*~#;&|<>!%\n\r\té-"), max_size=12), max_size=4)
)
def test_any_word_reaches_the_command_as_it_was(tmp_path_factory, words):
    folder = tmp_path_factory.mktemp("words")
    shows = "import json, sys; print(json.dumps(sys.argv[1:]))"
    (folder / "overlapse.py").write_text(shows)
    resources = Resources(nodes=1, gpus=0, time="1", setup=f"export PYTHONPATH={folder} # it's")
    script = Batch(name="job", words=words, resources=resources, folder=Path("/logs")).script()
    done = subprocess.run(["bash"], input=script.encode(), capture_output=True, check=True)
    assert json.loads(done.stdout) == words
    assert "\r" not in script


@pytest.mark.parametrize("name", STUDY)
def test_each_batch_script_runs_its_own_notebook_even_from_its_folder(tmp_path, monkeypatch, name):
    folder = init(tmp_path) / find_notebook(name).path.parent.name
    (tool := tmp_path / ".venv/bin/overlapse").parent.mkdir(parents=True)
    tool.write_text('#!/bin/sh\nprintf "%s\\n" "$SITE" "$@"')
    tool.chmod(0o755)
    monkeypatch.chdir(folder)
    variables = {"PATH": "/usr/bin:/bin", "SLURM_JOB_ID": "7", "OVERLAPSE_SETUP": "export SITE=set"}
    words = subprocess.check_output(["bash", "run.sbatch", "-p", "a b"], env=variables, text=True)
    assert words.splitlines() == ["set", "run", "--out", "runs/slurm-7", name, "-p", "a b"]
    assert find_notebook(name).path.parent == folder


def node(host, gpus=8, name="H100", nccl="2.30.7"):
    versions = {"nccl": nccl, "torch": "2.13.0", "cuda": "13.0", "python": "3.12", "overlapse": "1"}
    return {"host": host, "gpus": [{"name": name, "uuid": ""}] * gpus, **versions}


def test_every_gpu_of_every_node_gets_a_rank_and_none_is_shared():
    machine = choose_all({"0": node("a"), "1": node("b")}, "auto", None, None)
    assert (machine.label, machine.ranks) == ("16 x H100 on 2 nodes, NCCL 2.30.7", 16)
    pair = choose_all({"0": node("a", 1), "1": node("b", 1)}, "auto", None, None)
    assert (pair.ranks, pair.nodes, pair.sharing, pair.mps) == (2, 2, None, False)


@pytest.mark.parametrize(
    ("other", "ranks", "message"),
    [
        (node("b", name="A100"), None, "differ in their GPU (a: H100; b: A100)"),
        (node("b", 0), None, "differ in their GPU (a: H100; b: none)"),
        (node("b", 4), None, "differ in their number of GPUs (a: 8; b: 4)"),
        (node("b", nccl="2.28.9"), None, "differ in their NCCL"),
        (node("b", 4), 16, "16 ranks do not fit on 8 GPUs"),
    ],
)
def test_unlike_nodes_are_refused(other, ranks, message):
    with pytest.raises(OverlapseError) as refusal:
        choose_all({"0": node("a"), "1": other}, "auto", ranks, None)
    assert message in str(refusal.value)


def test_the_launchers_own_node_is_not_advertised_by_its_loopback_address():
    def agent(near, far):
        return Agent(SimpleNamespace(near=near, far=far), "", 0)

    agents = [agent("127.0.1.1", "127.0.0.1"), agent("192.0.2.1", "192.0.2.2")]
    assert addresses(agents) == ["192.0.2.1", "192.0.2.2"]


def test_a_task_of_srun_keeps_to_its_node_but_a_shell_has_them_all(monkeypatch):
    assert current_allocation() is None
    for name, value in {"JOB_ID": "7", "JOB_NUM_NODES": "2", "STEP_NUM_TASKS": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert current_allocation().nodes == 1
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert current_allocation().nodes == 2
