"""The manual's commands, links and list of names."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import overlapse
from overlapse.cli import _parser, main
from printed_runs import EXAMPLES

ROOT = Path(__file__).parents[1]
DATA = Path(overlapse.__file__).parent / "data"
STORED = ROOT / "tests/data/stored/1"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("phase*/README.md")])
COMMANDS = _parser()._subparsers._group_actions[0].choices


def commands_in(text):
    """The words after each `overlapse` that starts a command, up to any redirection."""
    lines = re.findall(r"(?m)(?:^|(?<= ))overlapse (.*)", text.replace("\\\n", " "))
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


def documented():
    blocks = [b for page in PAGES for b in re.findall(r"(?s)```sh\n(.*?)```", page.read_text())]
    texts = [*blocks, *(command.epilog for command in COMMANDS.values())]
    return list({shlex.join(w): w for text in texts for w in commands_in(text)}.values())


def needs_only_files(words):
    """The commands that start ranks have tests of their own, and so has the recorded study."""
    if "example" in words:
        return False
    return words[0] in ("read", "trace", "compare", "fit", "predict", "whatif", "init") or bool(
        {"--from", "paths"} & set(words)
    )


def test_every_command_has_an_example():
    assert [name for name, c in COMMANDS.items() if f"overlapse {name}" not in c.epilog] == []


@pytest.mark.parametrize("words", documented(), ids=" ".join)
def test_a_command_is_understood(words):
    own = words[: words.index("--")] if "--" in words else words
    assert _parser().parse_args(own).name == words[0]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The files that the manual's examples name."""
    monkeypatch.chdir(tmp_path)
    for folder in ("results", "logs", "regressors/nccl"):
        Path(folder).mkdir(parents=True)
    names = "slurm-1234.out results/a.txt auto.txt ring.txt tree.txt alone.txt run_low.txt"
    for name in [*names.split(), "run_high.txt"]:
        shutil.copy(EXAMPLES / "all_reduce.txt", name)
    log = "node1:7:7 [0] NCCL INFO NCCL version 2.30.7+cuda13.0\n"
    for name in ("slurm-1234.out", "nccl.node1.7.log"):
        with open(name, "a") as file:
            file.write(log)
    rows = (EXAMPLES / "all_gather.txt").read_text()
    Path("old.txt").write_text(re.sub(r"(?m)^.*all_gather.*\n", "", rows))
    for folder in ("runs/full", "runs/idle"):
        shutil.copytree(STORED / "study", folder)
    for folder in ("profiles", "runs/before", "runs/after", "before", "after"):
        shutil.copytree(DATA / "trace", folder)
    shutil.copy(DATA / "trace/rank0.json.gz", "logs/rank0.log.gz")
    rows = [f"{2**n},{nodes},4,{40 + nodes * 2**n / 1e5}" for nodes in (2, 4) for n in range(8, 30)]
    table = "\n".join(["shape,nodes,GPUsPerNode,dur(us)", *rows])
    Path("regressors/nccl/A100_allreduce_fp16.csv").write_text(table)


@pytest.mark.parametrize("words", [*filter(needs_only_files, documented())], ids=" ".join)
@pytest.mark.slow
def test_a_command_on_files_runs(words, workspace):
    if words[0] in ("predict", "whatif"):
        assert main(["fit", "regressors/nccl", "--out", "model"]) == 0
        Path("analysis").mkdir()
        shutil.copy(STORED / "workload.json", "analysis")
    if words[0] == "profile":
        assert main(["profile", "--out=prof", "--", "sh", "-c", "cp profiles/* prof/torch"]) == 0
    assert main(words) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_public_name_is_listed():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    assert set(overlapse.__all__) - listed == set()
