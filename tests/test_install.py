"""The wheel: what it holds, and what runs with its dependencies or beside torch alone."""

import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from overlapse import Policy, read_policy
from overlapse.cli import main
from processes import EXAMPLES, torchrun

TESTS = Path(__file__).parent
ROOT = TESTS.parent
DATA = ROOT / "lib/overlapse/data"


class Install:
    """A new environment with the wheel, and links to some packages and to what they require."""

    def __init__(self, folder, wheel, requirements):
        venv.create(folder, symlinks=True)
        self.python, (self.packages,) = folder / "bin/python", folder.glob("lib/*/site-packages")
        shutil.copytree(wheel, self.packages, dirs_exist_ok=True)
        self._linked = set()
        self._link(requirements)

    def _link(self, requirements, extra=""):
        for wanted in map(Requirement, requirements):
            if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
                continue
            package = importlib.metadata.distribution(wanted.name)
            if (package.name, "") not in self._linked:
                for name in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
                    if not (self.packages / name).exists():  # Packages can share a folder.
                        (self.packages / name).symlink_to(package.locate_file(name))
            for asked in ["", *wanted.extras]:
                if (package.name, asked) not in self._linked:
                    self._linked.add((package.name, asked))
                    self._link(package.requires or [], asked)

    def has(self, module):
        return (self.packages / module).exists()

    def run(self, *words, status=0):
        command = [self.python, *map(str, words)]
        variables = os.environ | {"PYTHONPATH": str(TESTS)}
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    def overlapse(self, *words, status=0):
        return self.run("-m", "overlapse", *words, status=status)


@pytest.fixture(autouse=True)
def _on_cpus_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The files of a wheel built from the source distribution."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site-packages")
    return folder / "site-packages"


@pytest.fixture(scope="module")
def beside_torch(tmp_path_factory, installed):
    """As after `pip install --no-deps`."""
    install = Install(tmp_path_factory.mktemp("no-deps"), installed, ["torch"])
    assert not any(map(install.has, ["numpy", "psutil", "pandas", "msgspec", "yaml"]))
    return install


@pytest.fixture(scope="module")
def plain(tmp_path_factory, installed):
    """As after `pip install`, without extras."""
    (ours,) = importlib.metadata.distributions(path=[str(installed)])
    install = Install(tmp_path_factory.mktemp("plain"), installed, ours.requires)
    assert not any(map(install.has, ["jupyterlab", "modal", "pytest"]))
    return install


def test_the_wheel_holds_the_phase_folders_the_c_sources_and_the_recorded_study(installed):
    phases = [*ROOT.glob("phase*/*.ipynb"), *ROOT.glob("phase*/params/*.yml")]
    phases += [*ROOT.glob("phase*/run.sbatch"), *ROOT.glob("phase*/run_modal.py")]
    sources = [*ROOT.glob("lib/**/*.[ch]"), *ROOT.glob("lib/**/*.jinja")]
    sources += [path for path in ROOT.glob("lib/overlapse/data/**/*") if path.is_file()]
    assert len(phases) >= 20 and sources
    expected = [installed / "overlapse/phases" / path.relative_to(ROOT) for path in phases]
    expected += [installed / path.relative_to(ROOT / "lib") for path in sources]
    assert [path for path in expected if not path.is_file()] == []
    assert [path.name for path in installed.iterdir() if not path.suffix] == ["overlapse"]


def test_the_wheel_builds_its_plugin_and_finds_its_notebooks_by_itself(
    plain, tmp_path, monkeypatch
):
    script = (
        "from overlapse import plugin_path; from overlapse.study.notebooks import find_notebook;"
        "print(plugin_path()); print(find_notebook('tuner').path)"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    plugin, notebook = map(Path, plain.run("-c", script).stdout.splitlines())
    assert plugin.is_relative_to(tmp_path) and plugin.is_file()
    assert notebook.is_relative_to(plain.packages) and json.loads(notebook.read_text())["cells"]


@pytest.mark.slow
def test_the_plain_install_draws_its_reports(plain):
    plain.overlapse("run", "tuner", "--from", TESTS / "data/stored/1/study", "--out=run")
    plain.overlapse("trace", DATA / "trace", "--out=trace")
    plain.overlapse("fit", DATA / "latency", "--out=fit/model.json")
    assert Path("run/report.html").exists() and Path("trace/report.html").exists()
    assert Path("fit/model.json").exists()


def test_a_missing_extra_is_named_with_the_line_to_type(plain):
    pip = f"{plain.python} -m pip install"
    refusal = plain.overlapse("run", "--on=modal", "--dry-run", status=2).stderr
    assert refusal.startswith("overlapse: modal is not installed")
    assert refusal.endswith(f"  {pip} 'overlapse[modal]'\n")
    assert plain.overlapse("init", ".").stdout.endswith(f"  {pip} 'overlapse[lab]'\n")


@pytest.mark.parametrize(
    "line",
    [
        *("run", "run --from example", "read a", "trace a", "profile --from a"),
        *("sample p2p", "merge a", "fit a --out=b", "whatif a b --nodes=1 --gpus-per-node=2"),
        "predict a --collective=all_reduce --bytes=1M --nodes=1 --gpus-per-node=2",
    ],
)
def test_a_missing_dependency_is_named_with_the_line_to_type(beside_torch, line):
    cause, remedy = beside_torch.overlapse(*line.split(), status=2).stderr.splitlines()
    assert " is not installed. " in cause
    assert remedy == f"  {beside_torch.python} -m pip install overlapse"
    assert os.listdir() == []


def draw_elsewhere(done, folder):
    """Move the folder, and run on it the command that overlapse has named, with every package."""
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("  overlapse ")]
    here, there = Path(folder).absolute(), Path("copied").absolute()
    here.rename(there)
    assert main([str(there) if w == str(here) else w for w in shlex.split(line)[1:]]) == 0
    return there


@pytest.mark.slow
def test_a_job_is_tuned_beside_torch_alone_and_drawn_elsewhere(beside_torch):
    job = [beside_torch.python, *torchrun(EXAMPLES / "train_ddp.py", "--steps=20")[1:]]
    done = beside_torch.overlapse("tune", "--out=my run", "--", *job, "--log-every=20")
    assert done.stdout.startswith("step 20 loss")
    assert isinstance(read_policy("my run/policy.conf"), Policy)
    assert not Path("my run/report.html").exists()
    report = (draw_elsewhere(done, "my run") / "report.html").read_text()
    assert "20 steps and ended with status 0" in report


def one_rank(install, then):
    """A job of eight steps, followed by shell code."""
    script = """
import torch, torch.distributed as dist, overlapse
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(8):
    dist.all_reduce(torch.ones(4))
    overlapse.mark_step()
dist.destroy_process_group()
"""
    return ["--", "sh", "-c", f'"$0" -c "$1" && {then}', install.python, script]


@pytest.mark.parametrize("words", ["tune", "apply empty.conf", "profile"])
def test_a_failed_job_keeps_its_status_beside_torch_alone(beside_torch, words):
    Path("empty.conf").touch()
    beside_torch.overlapse(*words.split(), *one_rank(beside_torch, "exit 7"), status=7)
    if words == "profile":
        assert len(list(Path().glob("runs/*/torch/rank0-*.json.gz"))) == 1


def test_traces_captured_beside_torch_alone_are_analysed_elsewhere(beside_torch):
    job = f"cp {shlex.quote(str(DATA))}/trace/* run/torch"
    done = beside_torch.overlapse(
        "profile", "--with=torch,debug", "--out=run", "--", "sh", "-c", job
    )
    assert sorted(os.listdir("run")) == ["profile.json", "torch"]
    copied = draw_elsewhere(done, "run")
    assert "debug captured nothing" in (copied / "report.html").read_text()
    assert (copied / "collectives.csv").exists() and (copied / "workload.json").exists()


@pytest.mark.slow
def test_patterns_and_the_doctor_run_beside_torch_alone(beside_torch):
    done = beside_torch.overlapse("profile", "--pattern=ring,streams", "--out=run")
    assert [line.split()[1] for line in done.stdout.splitlines() if line[0] != " "] == [
        "captured",
        "unavailable",
    ]
    assert (draw_elsewhere(done, "run") / "patterns.csv").exists()
    assert "not checked, since numpy is not installed" in beside_torch.overlapse("doctor").stdout
