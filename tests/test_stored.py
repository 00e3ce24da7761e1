"""What users have stored must open whole in every later release. Never regenerate these files."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import overlapse
from overlapse.core.runs import Run
from overlapse.study.on_modal import _Ticket
from overlapse.workloads.workload import program_of

STORED = Path(__file__).parent / "data" / "stored" / "1"


@pytest.mark.parametrize(
    ("kind", "table", "column", "row", "value"),
    [
        (overlapse.Baseline, "summary", "time_us", 0, 2676.754),
        (overlapse.Contention, "summary", "time_us", 0, 5654.6045),
        (overlapse.IterationProxy, "settings", "step_ms", 0, 3.03132),
        (overlapse.Tuning, "speedup", "speedup", 2, 6.515061),
    ],
)
def test_a_study(tmp_path, monkeypatch, kind, table, column, row, value):
    monkeypatch.chdir(tmp_path)
    part = kind(from_run=STORED / "study")
    assert part.hardware == "CPU, gloo, 2 ranks"
    assert all(isinstance(part.table(name), pd.DataFrame) for name in part.table_names)
    assert part.table(table)[column].iloc[row] == pytest.approx(value)
    assert all(len(part.table(name).columns) for name in part.table_names)
    assert part.findings() and "runs" not in repr(part) and part.out == STORED / "study"
    assert not list(tmp_path.iterdir())  # Opening a run writes nothing.


@pytest.mark.parametrize(
    ("kind", "table", "column", "value"),
    [
        (overlapse.Evaluation, "speedups", "speedup", 3.862214),
        (overlapse.CollectivesTour, "cost", "time_us", 1130.745),
        (overlapse.IterationProxy, "settings", "step_ms", 7.014065),  # Of a replayed workload.
        (overlapse.Regressors, "residuals", "measured_us", 730.416),
    ],
)
def test_the_other_notebooks(kind, table, column, value):
    part = kind(from_run=STORED / "extras")
    assert part.table(table)[column].iloc[0] == pytest.approx(value)
    assert all(len(part.table(name)) for name in part.table_names) and part.findings()


def test_a_split_sweep_and_an_adaptive_one(tmp_path):
    written = overlapse.merge_samples(STORED / "sweep", out=tmp_path)
    rows = overlapse.read_benchmarks([path for path in written if path.stem.endswith("_1_2")])
    assert rows["collective"].value_counts().to_dict() == {"all_reduce": 10, "all_gather": 6}
    times = rows.set_index(["collective", "size_bytes"])["time_us"]
    assert (times["all_reduce", 133_120], times["all_gather", 64]) == (6003.546, 730.416)


def test_the_files_that_mark_a_capture_an_analysis_and_a_run_on_modal(tmp_path):
    folder = shutil.copytree(STORED / "marks", tmp_path / "capture")
    shutil.copytree(STORED.parents[1] / "ddp", folder / "torch")
    analysis = overlapse.TraceAnalysis(folder)
    assert analysis.problems() == []
    with pytest.raises(overlapse.OverlapseError, match="already holds an analysis"):
        analysis.save(folder, report=False)
    ticket = _Ticket.of(Run(folder))
    assert (ticket.folder, ticket.call, ticket.asked["gpu"]) == ("h100-1a2b3c4d", "fc-01", "H100:2")


def test_saving_an_opened_run_copies_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuning = overlapse.Tuning(from_run=STORED / "study")
    copy = tuning.save()
    assert overlapse.read_policy(copy / "policy.conf") == tuning.policy != overlapse.Policy()
    assert overlapse.Tuning(from_run=copy).findings() == tuning.findings()
    assert tuning.out == copy != STORED / "study"


def test_an_opened_run_takes_no_other_parameters():
    saved = overlapse.Tuning(from_run=STORED / "study").parameters
    assert overlapse.Tuning(from_run=STORED / "study", **saved).parameters == saved
    with pytest.raises(overlapse.OverlapseError, match=f"blocks {saved['blocks']}, not 99"):
        overlapse.Tuning(from_run=STORED / "study", blocks=99)
    edited_cell = {"from_run": STORED / "study", "blocks": 99}
    with pytest.raises(overlapse.OverlapseError, match="set blocks back to 16"):
        overlapse.Tuning.from_notebook(edited_cell)


def test_the_tuners_tables_share_their_names():
    table = overlapse.Tuning(from_run=STORED / "study").table
    assert set(table("search")["policy"]) <= set(table("samples")["policy"])
    assert set(table("samples")["stage"]) - set(table("speedup")["stage"]) == {"search"}


def test_a_tuned_job_and_its_policy():
    job = overlapse.TunedJob(STORED / "tuned")
    last, others = job.policy.rules
    assert (last.setting, last.position.period, last.position.ends_step) == (
        overlapse.Setting(),
        18,
        True,
    )
    assert (others.setting.channels, others.min_bytes, others.ranks) == (4, 2**26, 2)
    assert (job.exit_status, len(job.table("samples"))) == (0, 123)
    assert "1.062x" in " ".join(job.findings())
    # 10.3 ms in the one whole block of 9.44 s. The job ended in the next.
    assert "overlapse used 0.11% of that time" in " ".join(job.findings())


def test_a_job_with_a_policy_of_version_2(tmp_path):
    job = overlapse.TunedJob(STORED.with_name("2") / "tuned")
    assert dict(job.policy.knobs) == {"fsdp_keep_units": 12}
    assert dict(job.policy.variables)["NCCL_MIN_NCHANNELS"] == 8
    assert [rule.setting.channels for rule in job.policy.rules] == [None, None, None, 2, 2]
    assert "1.172x" in " ".join(job.findings())
    copy = shutil.copytree(job.out, tmp_path / "tuned")
    report = (overlapse.TunedJob(copy).save() / "report.html").read_text()
    for words in (
        "Keep 12 FSDP2 units whole after forward",
        "Use 2 channels for the last 11 of every 12 all-gathers of 8 MiB to 16 MiB",
        "Leave the first one to NCCL.",
        "measured on collectives alone, and not on the step",
        "reshard_after_forward=False",
        "export NCCL_BUFFSIZE=8388608 NCCL_MIN_NCHANNELS=8",
        f"overlapse apply {copy}/policy.conf",
    ):
        assert words in report


def test_a_notebooks_training_job():
    job = overlapse.TrainingJob(from_run=STORED.with_name("2") / "training-job")
    assert repr(job).startswith("A model with wrap='fsdp2' on CPU, gloo, 2 ranks")
    assert job.tune().policy.knobs == (("fsdp_hold_units", 3),)


def test_the_tuner_notebook_never_replaces_a_jobs_policy(tmp_path):
    out = shutil.copytree(STORED / "tuned", tmp_path / "tuned")
    before = sorted(out.rglob("*"))
    for start in (overlapse.run_study, overlapse.Tuning):
        for given in ({}, {"from_run": STORED / "study"}):
            with pytest.raises(overlapse.OverlapseError, match="holds a tuned job"):
                start(out=out, **given)
    assert sorted(out.rglob("*")) == before
    assert overlapse.read_policy(out) == overlapse.read_policy(STORED / "tuned")


def test_a_latency_model():
    model = overlapse.LatencyModel.load(STORED / "model.json")
    answer = model.predict("all_reduce", nodes=1, gpus_per_node=2, size_bytes=["128M", "1G"])
    assert list(answer["time_us"]) == pytest.approx([321.1577, 2407.990])
    assert list(answer["high_us"]) == pytest.approx([326.5667, 3452.300])


def test_a_workload():
    workload = overlapse.read_workload(STORED / "workload.json")
    assert workload.ranks == 2
    assert sum(call.size_bytes for call in program_of(workload, 0).calls()) == 1_208_598_528
