"""The sampling plan as SLURM jobs. Each job runs the same command on its nodes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from overlapse.core.errors import LaunchError, OverlapseError
from overlapse.launch.slurm.jobs import follow, job_ranks, submit
from overlapse.launch.slurm.script import Batch, Resources
from overlapse.sampling.config import read_configs
from overlapse.sampling.merge import merge_and_print
from overlapse.sampling.sample import PLAN, SampleParameters


def sampling_on_slurm(
    configs: Sequence[str],
    options: Mapping[str, Any],
    resources: Resources,
    *,
    dry_run: bool,
    detach: bool,
) -> None:
    """A job or an array for each topology. `options` are those of `overlapse sample`, by name."""
    folder = Path(options.get("out") or ".").expanduser().absolute()
    batches = _sampling_batches(configs, options, resources, folder)
    if dry_run:
        print("\n".join(batch.shown_script() for batch in batches), end="")
        return
    refusals = {batch.name: why for batch in batches if (why := batch.refusal())}
    if len(refusals) == len(batches):
        raise OverlapseError(
            f"SLURM refuses the job ({batches[0].resources}): {refusals[batches[0].name]}"
        )
    for name, why in refusals.items():
        print(f"Skipped {name}: {why}", flush=True)
    batches = [batch for batch in batches if batch.name not in refusals]
    jobs = submit(batches)
    if detach:
        print(f"The logs: {folder / 'slurm'}\nOnce all have ended: overlapse merge {folder}")
        return
    try:
        follow(batches, jobs, "The same command")
    except LaunchError as error:
        raise LaunchError(
            f"{error} `overlapse merge` joins the parts that have finished."
        ) from None
    if options.get("part") is None:
        merge_and_print(folder)


def _sampling_batches(
    configs: Sequence[str], options: Mapping[str, Any], resources: Resources, folder: Path
) -> list[Batch]:
    p = SampleParameters.of(options)
    read = read_configs(configs, p.plan)
    flags = ["--out", str(folder)]
    for name, value in options.items():
        if name not in ("out", "plan", "ranks") and value is not False:
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    parts = p.parts if p.parts > 1 and "part" not in options else 0
    suffix = f"-{p.dtype}" + (f"-part{p.part}" if "part" in options else "")

    def batch(names: list[str], own: Resources, ranks: int | None) -> Batch:
        kernels = "-".join(read[name].kernel for name in names) if configs else "all"
        size = f"{own.nodes}x{ranks // own.nodes if ranks else 'all'}"
        words = ["sample", *names, *flags, *([f"--ranks={ranks}"] if ranks else [])]
        return Batch(
            name=f"{size}-{kernels[:80]}{suffix}",
            words=words,
            resources=dataclasses.replace(own, ranks=ranks),
            folder=folder / "slurm",
            parts=parts,
        )

    if not p.plan:
        return [batch(list(read), resources, job_ranks(p.ranks, p.backend, resources))]
    batches = []
    for nodes, each in PLAN:
        names = [name for name in read if read[name].collective != "p2p" or nodes * each == 2]
        if names and nodes <= resources.nodes and each <= (resources.gpus_asked or each):
            own = dataclasses.replace(resources, nodes=nodes, gpus=each if resources.gpus else 0)
            batches.append(batch(names, own, nodes * each))
    if not batches:
        raise OverlapseError(f"no topology of the plan fits on {resources}")
    return batches
