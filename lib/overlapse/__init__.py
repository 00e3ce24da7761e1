"""Measure NCCL beside compute, and tune it for step time.

The imports under `TYPE_CHECKING` are the public API. Editors and type checkers follow them. At run
time each is made on first use, from the table below them, so that importing overlapse loads neither
torch nor plotting.
"""

import importlib
from typing import TYPE_CHECKING, Any

from overlapse.core.version import __version__ as __version__

if TYPE_CHECKING:
    from overlapse.benchmarks.comparison import Comparison as Comparison
    from overlapse.benchmarks.nccl_log import NcclLog as NcclLog
    from overlapse.benchmarks.nccl_log import read_nccl_log as read_nccl_log
    from overlapse.benchmarks.read import read_benchmarks as read_benchmarks
    from overlapse.capture.result import Profile as Profile
    from overlapse.capture.run import profile as profile
    from overlapse.capture.run import profile_patterns as profile_patterns
    from overlapse.comparing.step_comparison import StepComparison as StepComparison
    from overlapse.comparing.step_comparison import compare as compare
    from overlapse.core.errors import LaunchError as LaunchError
    from overlapse.core.errors import OverlapseError as OverlapseError
    from overlapse.core.parameters import check_parameters as check_parameters
    from overlapse.hangs.analysis import HangAnalysis as HangAnalysis
    from overlapse.hangs.watch.wrap import WatchedJob as WatchedJob
    from overlapse.hangs.watch.wrap import watch as watch
    from overlapse.latency.model import LatencyModel as LatencyModel
    from overlapse.latency.model import fit_latency as fit_latency
    from overlapse.latency.regressors import Regressors as Regressors
    from overlapse.latency.what_if import StepPrediction as StepPrediction
    from overlapse.launch.modal.app import modal_app as modal_app
    from overlapse.plugin.build import plugin_path as plugin_path
    from overlapse.plugin.policy_file import read_policy as read_policy
    from overlapse.plugin.policy_file import write_policy as write_policy
    from overlapse.plugin.settings import Policy as Policy
    from overlapse.plugin.settings import Position as Position
    from overlapse.plugin.settings import Rule as Rule
    from overlapse.plugin.settings import Setting as Setting
    from overlapse.ranks.marks import mark_step as mark_step
    from overlapse.ranks.marks import report_latency as report_latency
    from overlapse.results.link import report_link as report_link
    from overlapse.sampling.merge import merge_samples as merge_samples
    from overlapse.sampling.sample import sample_latency as sample_latency
    from overlapse.study.baseline import Baseline as Baseline
    from overlapse.study.contention import Contention as Contention
    from overlapse.study.evaluation.phase import Evaluation as Evaluation
    from overlapse.study.iteration import IterationProxy as IterationProxy
    from overlapse.study.run import run_study as run_study
    from overlapse.study.tour import CollectivesTour as CollectivesTour
    from overlapse.study.training_job import TrainingJob as TrainingJob
    from overlapse.study.tuning.phase import Tuning as Tuning
    from overlapse.traces.analyser import NcclAnalyser as NcclAnalyser
    from overlapse.traces.analysis import TraceAnalysis as TraceAnalysis
    from overlapse.tuner.tune import tune as tune
    from overlapse.tuner.tuned_job import TunedJob as TunedJob
    from overlapse.workloads.workload import Workload as Workload
    from overlapse.workloads.workload_file import read_workload as read_workload
    from overlapse.workloads.workload_file import write_workload as write_workload
else:
    _NAMES_IN = {
        "benchmarks.comparison": ["Comparison"],
        "benchmarks.nccl_log": ["NcclLog", "read_nccl_log"],
        "benchmarks.read": ["read_benchmarks"],
        "capture.result": ["Profile"],
        "capture.run": ["profile", "profile_patterns"],
        "comparing.step_comparison": ["StepComparison", "compare"],
        "core.errors": ["LaunchError", "OverlapseError"],
        "core.parameters": ["check_parameters"],
        "hangs.analysis": ["HangAnalysis"],
        "hangs.watch.wrap": ["WatchedJob", "watch"],
        "latency.model": ["LatencyModel", "fit_latency"],
        "latency.regressors": ["Regressors"],
        "latency.what_if": ["StepPrediction"],
        "launch.modal.app": ["modal_app"],
        "plugin.build": ["plugin_path"],
        "plugin.policy_file": ["read_policy", "write_policy"],
        "plugin.settings": ["Policy", "Position", "Rule", "Setting"],
        "ranks.marks": ["mark_step", "report_latency"],
        "results.link": ["report_link"],
        "sampling.merge": ["merge_samples"],
        "sampling.sample": ["sample_latency"],
        "study.baseline": ["Baseline"],
        "study.contention": ["Contention"],
        "study.evaluation.phase": ["Evaluation"],
        "study.iteration": ["IterationProxy"],
        "study.run": ["run_study"],
        "study.tour": ["CollectivesTour"],
        "study.training_job": ["TrainingJob"],
        "study.tuning.phase": ["Tuning"],
        "traces.analyser": ["NcclAnalyser"],
        "traces.analysis": ["TraceAnalysis"],
        "tuner.tune": ["tune"],
        "tuner.tuned_job": ["TunedJob"],
        "workloads.workload": ["Workload"],
        "workloads.workload_file": ["read_workload", "write_workload"],
    }
    _MODULE_OF = {name: f"overlapse.{m}" for m, names in _NAMES_IN.items() for name in names}
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'overlapse' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return list(__all__)
