"""The study: several notebooks into one run folder, here or as a SLURM job."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from overlapse.core import runs
from overlapse.core.claims import claimed
from overlapse.core.errors import OverlapseError, unknown_name
from overlapse.core.parameters import one_of
from overlapse.core.runs import Run
from overlapse.launch.detect import shared_probe
from overlapse.launch.slurm.jobs import follow, job_ranks, submit
from overlapse.launch.slurm.script import Batch, Resources
from overlapse.study.notebooks import NOTEBOOKS, STUDY, Notebook, find_notebook
from overlapse.study.phase import differences, refuse_to_mix, spare_tuned_job
from overlapse.study.replay import read_step
from overlapse.tuner.online.journal import PART
from overlapse.tuner.tune import redraw_job

PRESETS = ("quick", "full")
Plan = dict[Notebook, dict[str, Any]]


def run_study(
    notebooks: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    *,
    preset: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    from_run: str | os.PathLike[str] | None = None,
) -> Path:
    """Run notebooks with papermill, by default the four of the study, and return the run folder.

    Each parameter goes to the notebooks that have it. An `out` that holds a stopped run resumes
    it. `from_run` redraws a saved run without measuring, into `out`, which may be the same folder.
    """
    names = list(map(str, [notebooks] if isinstance(notebooks, str | os.PathLike) else notebooks))
    parameters = dict(parameters or {})
    out, from_run = parameters.pop("out", out), parameters.pop("from_run", from_run)
    source = None
    if from_run is None:
        plan = measuring_plan(names, preset, parameters)
    elif preset or parameters:
        raise OverlapseError("a saved run is redrawn with its own parameters: leave the others out")
    else:
        source = Run.existing(from_run)
        plan = _redrawing(source, names)
    run = Run.writable(out)
    for notebook in plan:
        spare_tuned_job(run, notebook.name)
    if source and not names and PART in source.parts():
        redraw_job(source, run)
    try:
        run_plan(plan, run)
    except KeyboardInterrupt:
        print(f"Stopped. The samples so far are kept; resume with --out {run.path}", flush=True)
        raise
    return run.path


def run_plan(plan: Plan, run: Run) -> None:
    from overlapse.study.execute import execute

    with shared_probe(), claimed(run.path, shared=True) if plan else nullcontext():
        for number, (notebook, values) in enumerate(plan.items(), 1):
            print(f"[{number}/{len(plan)}] {notebook.name} ({notebook.path})", flush=True)
            began, target = time.monotonic(), run.folder(notebook.name) / f"{notebook.name}.ipynb"
            # A failed attempt must not replace the executed copy of a finished run.
            attempt = target.with_suffix(".unfinished.ipynb")
            with claimed(target.parent, target.name):
                execute(notebook.path, attempt, values | {"out": str(run.path)})
                attempt.replace(target)
            print(f"  done in {time.monotonic() - began:.0f} s", flush=True)


def measuring_plan(names: Sequence[str], preset: str | None, parameters: Mapping[str, Any]) -> Plan:
    """Each notebook's parameters. All are checked before the first notebook starts."""
    notebooks = [find_notebook(name) for name in names or STUDY]
    known = {name for notebook in notebooks for name in notebook.parameter_type.names()}
    for name in parameters:
        if name not in known:
            raise unknown_name("parameter", name, known)
    plan = {}
    for notebook in notebooks:
        if not preset and notebook.has_edited_quick():
            edited = notebook.preset_file("quick")
            print(f"Note: {edited} is edited, and is read only with --preset quick.", flush=True)
        values = dict(notebook.preset(one_of(*PRESETS)(preset)) if preset else {})
        values |= {n: v for n, v in parameters.items() if n in notebook.parameter_type.names()}
        plan[notebook] = notebook.parameter_type.of(values).as_json(values)
    return plan


def asked_ranks(notebook: Notebook, values: Mapping[str, Any]) -> int | None:
    """What a notebook's parameters say of its rank count, before it is sent to a machine."""
    if values.get("paths") or "ranks" not in notebook.parameter_type.names():
        raise OverlapseError(f"{notebook.name} would only read files, so leave out --on")
    if values.get("workload"):
        return read_step(values["workload"], None).ranks
    return values.get("ranks")


def check_resumable(plan: Plan, run: Run) -> None:
    """As far as is known without the machine. A notebook would object only after a long wait."""
    for notebook, values in plan.items():
        spare_tuned_job(run, notebook.name)
        if entry := run.parts().get(notebook.name):
            asked = notebook.parameter_type.of(values).measured()
            known = {name: value for name, value in asked.items() if value not in (None, "auto")}
            refuse_to_mix(run, notebook.name, differences(entry["parameters"], known))


def _redrawing(source: Run, names: list[str]) -> Plan:
    parts = {name: entry for name, entry in source.parts().items() if name in NOTEBOOKS}
    finished = [name for name, entry in parts.items() if entry["status"] == "complete"]
    if source.path == runs.EXAMPLE:  # The other notebooks were recorded on other machines.
        names = names or list(STUDY)
    resume = f"Resume it with --out {source.path}"
    if not finished and PART not in source.parts():
        raise OverlapseError(f"{source.path} holds no finished notebook. {resume}")
    for name in [] if names else sorted(parts.keys() - finished):
        print(f"Note: {name} did not finish, and is left out. {resume}", flush=True)
    notebooks = [find_notebook(name) for name in names or finished]
    if lacking := [notebook.name for notebook in notebooks if notebook.name not in finished]:
        raise OverlapseError(
            f"{source.path} holds no finished {lacking[0]} run. "
            f"It has: {', '.join(finished) or 'a tuned job'}."
        )
    # The defaults stand in for whatever the user has since written in a notebook's first cell.
    opened = {"from_run": str(source.path)}
    return {notebook: notebook.parameter_type().measured() | opened for notebook in notebooks}


def study_on_slurm(
    notebooks: Sequence[str],
    preset: str | None,
    parameters: Mapping[str, str],
    out: str | None,
    resources: Resources,
    *,
    dry_run: bool,
    detach: bool,
) -> None:
    """The job runs the same command on its nodes."""
    plan = measuring_plan(notebooks, preset, parameters)
    counts = [job_ranks(asked_ranks(n, v), v.get("backend"), resources) for n, v in plan.items()]
    if counts[0] and len(set(counts)) == 1:
        parameters = {**parameters, "ranks": str(counts[0])}
        plan = {notebook: values | {"ranks": counts[0]} for notebook, values in plan.items()}
    resources = replace(resources, ranks=max(count or 0 for count in counts))
    if out:
        check_resumable(plan, Run(out))
    words = ["run", *(str(notebook.path) for notebook in plan)]
    words += ["--preset", preset] if preset else []
    words += [word for pair in parameters.items() for word in ("-p", *pair)]
    name = "-".join(notebook.name for notebook in plan) if notebooks else "study"

    def batch(folder: Path) -> Batch:
        own = [*words, "--out", str(folder)]
        return Batch(name=name, words=own, resources=resources, folder=folder / "slurm")

    trial = batch(Run(out or "runs/NEW").path)
    if dry_run:
        print(trial.shown_script(), end="")
        return
    if refusal := trial.refusal():
        raise OverlapseError(f"SLURM refuses the job ({resources}): {refusal}")
    run = Run.writable(out)
    batches = [batch(run.path)]
    jobs = submit(batches)
    print(f"Its log is {batches[0].log_file(jobs[0])}", flush=True)
    if not detach:
        follow(batches, jobs, f"The same command with --out {run.path}")
        print(f"Job {jobs[0]} completed.")
