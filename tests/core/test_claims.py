"""Two commands, or two jobs, that are given one folder."""

import contextvars
import errno
import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from overlapse.cli import main
from overlapse.core.claims import JobClaim, claimed, is_contested
from overlapse.sampling.parts import HEADER
from overlapse.traces.analysis import EXAMPLE

OUT = Path("out")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def elsewhere(action, *arguments):
    """As another process would, which does not hold this one's claims."""
    return contextvars.Context().run(action, *arguments)


@pytest.mark.parametrize(
    ("words", "folder", "part"),
    [
        (f"trace {EXAMPLE} --no-report", "out", ""),
        ("merge .", "out", ""),
        ("fit sampling_data", "out", ""),
        ("run baseline --from example", "out", ""),
        ("run baseline --from example", "out/baseline", "baseline.ipynb"),
    ],
)
def test_a_command_leaves_a_claimed_folder_alone(capsys, words, folder, part):
    Path("sampling_data").mkdir()
    rows = "".join(f"{2**n},1,2,{20 + 2**n / 1024}\n" for n in range(10, 20))
    Path("sampling_data/X_allreduce_fp16_1_2_1_1.csv").write_text(f"{HEADER}\n{rows}")
    with claimed(Path(folder), part):
        assert elsewhere(main, [*words.split(), "--out=out"]) == 2
    assert "another process is writing to" in capsys.readouterr().err
    assert [path for path in OUT.rglob("*") if path.is_file()] == []


def test_a_shared_claim_lasts_until_its_last_holder_has_gone():
    def share():
        with claimed(OUT, shared=True):
            pass

    with claimed(OUT, shared=True):
        elsewhere(share)
        assert job("a") == "out/job-2"


def has_results(folder):
    return (folder / "results").exists()


def job(*launches, resume=False):
    """A job that writes results and ends. Returns its folder."""
    with JobClaim(OUT, launches, has_results, resume).held(keep=True) as folder:
        (folder / "results").touch()
    return str(folder)


def test_a_job_keeps_its_folder_through_restarts_and_on_all_its_nodes():
    assert [job("a", "b"), job("c"), job("d")] == ["out", "out/job-2", "out/job-3"]
    assert [job("b", "e"), job("e"), job("c")] == ["out", "out", "out/job-2"]


def test_only_a_job_that_has_ended_is_resumed():
    with JobClaim(OUT, ["a"], has_results).held(keep=True):
        assert is_contested(OUT)
        assert job("b", resume=True) == "out/job-2"
    assert not is_contested(OUT)
    assert job("c", resume=True) == "out"


def test_each_task_of_an_array_resumes_its_own_folder(monkeypatch):
    def task(array, number, **options):
        monkeypatch.setenv("SLURM_JOB_ID", str(array + number))
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(number))
        return job(os.urandom(4).hex(), **options)

    assert [task(10, n, resume=True) for n in (1, 0, 2)] == ["out", "out/job-0", "out/job-2"]
    assert [task(20, n, resume=True) for n in (0, 1, 2)] == ["out/job-0", "out", "out/job-2"]
    assert task(30, 0) == "out/job-0-2"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert task(30, 0) == "out/job-0-2"


def test_jobs_that_start_at_once_get_a_folder_each():
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(job, "abcdabcd"))
    assert folders[:4] == folders[4:] and len(set(folders)) == 4


def test_a_job_that_ends_while_another_looks_at_its_folder_keeps_it():
    def after_a_whole_job(folder):
        answer = has_results(folder)
        job("a")
        return answer

    with JobClaim(OUT, ["b"], after_a_whole_job).held(keep=True) as folder:
        assert str(folder) == "out/job-2"


def test_a_job_on_another_node_keeps_its_folder_where_there_are_no_locks(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    OUT.mkdir()
    (claim := OUT / ".overlapse-claim").write_text(json.dumps({"launches": ["a"], "host": "n2"}))
    assert job("b") == "out/job-2"
    os.utime(claim, (0, 0))  # It never wrote anything.
    assert job("c") == "out"
