"""The evaluation notebook on gloo, and the arithmetic of what learning costs."""

import math

import pandas as pd
import pytest

from overlapse import Evaluation, OverlapseError, run_study
from overlapse.study.evaluation.phase import payback_step, step_times


@pytest.mark.slow
def test_the_notebook_compares_every_method_on_fresh_blocks(tmp_path):
    small = {"workloads": "mixed", "budget": 80, "blocks": 4, "block_ms": 30, "backend": "gloo"}
    out = run_study("evaluation", parameters=small, out=tmp_path / "run")
    speedups = pd.read_csv(out / "evaluation/speedups.csv").set_index("method")
    assert list(speedups.index) == [
        "best bandwidth",
        "static",
        "epsilon-greedy",
        "online",
        "oracle",
    ]
    samples = pd.read_csv(out / "evaluation/samples.csv").pivot(index="block", columns="policy")
    ratios = samples["step_ms"]["default"] / samples["step_ms"][speedups["policy"]["online"]]
    assert speedups["speedup"]["online"] == pytest.approx(ratios.prod() ** (1 / 4))
    learning = pd.read_csv(out / "evaluation/learning.csv")
    assert (learning["settled_step"] <= 80 + 4).all()
    report = (out / "report.html").read_text()
    assert report.count("<img") == 3 and "1 workload." in report and "1 workloads" not in report


@pytest.mark.parametrize(("name", "reason"), [("ddp-2048", "needs NCCL"), ("gpt", "some of")])
def test_a_workload_that_cannot_run_is_refused(tmp_path, name, reason):
    with pytest.raises(OverlapseError, match=reason):
        Evaluation(workloads=[name], backend="gloo", out=tmp_path)


def test_steps_are_charged_their_policy_and_pay_back_within_or_beyond_the_horizon():
    blocks = [{"policy": "slow", "steps": 2}, {"policy": "fast", "steps": 1}]
    costs = {"default": 10, "slow": 15, "fast": 8}
    assert list(step_times(blocks, costs, 6)) == [10, 15, 15, 8, 8, 8]
    for horizon in (6, 20):
        saved = (10 - step_times(blocks, costs, horizon)).cumsum()
        assert payback_step(saved, 2) == 9
    assert math.isnan(payback_step(saved, 0))
