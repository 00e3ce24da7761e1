"""Running the user's command with the plugin in NCCL, and overlapse in each of its ranks."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError, say
from overlapse.core.machine import overrides
from overlapse.hangs.watch.options import Watch
from overlapse.hangs.watch.wrap import run_watched
from overlapse.launch.wrap import (
    rank_environment,
    shared_gpu,
    sharing_fields,
    tell_of_sharing,
)
from overlapse.plugin.build import plugin_path
from overlapse.plugin.environment import named_policy, plugin_variables
from overlapse.plugin.policy_file import policy_path, read_policy
from overlapse.tuner.knobs import check_knobs
from overlapse.tuner.options import VARIABLE, Effort, Options


class Ended(NamedTuple):
    status: int
    joined: bool  # Whether a rank on this node called init_process_group.
    owner: str  # What rank 0 writes to the manifest, if this command started it.
    failure: str  # Fit to be saved. The user has been told of it.


def run_attached(
    command: Sequence[str],
    *,
    policy_file: str | os.PathLike[str] | None,
    watch: Watch,
    effort: Effort | None = None,
    out: Path | None = None,
    resume: bool = False,
    ranks_per_gpu: int | None = None,
    nccl_library: str | None = None,
) -> Ended:
    variables = _plugin_variables(policy_file)
    shared = shared_gpu(command, ranks_per_gpu, nccl_library)
    for note in [] if effort else overrides():  # A tuned job logs its own.
        say(note)
    tell_of_sharing(shared)
    with (
        tempfile.TemporaryDirectory(prefix="overlapse-", ignore_cleanup_errors=True) as scratch,
        rank_environment(shared, nccl_library) as for_ranks,
    ):
        options = Options(
            plugin=variables["NCCL_TUNER_PLUGIN"],
            scratch=scratch,
            effort=effort,
            out=str(out or ""),
            resume=resume,
            sharing=sharing_fields(shared),
        )
        variables |= for_ranks | {VARIABLE: options.to_text()}
        job = run_watched(command, variables, watch, out)
        joined = Path(scratch, "joined").exists()
        return Ended(job.exit_status, joined, Path(scratch).name, job.saved_failure)


def _plugin_variables(policy_file: str | os.PathLike[str] | None) -> dict[str, str]:
    policy_file = named_policy() if policy_file is None else policy_file
    path = None if policy_file is None else policy_path(policy_file)
    if path:
        _check_policy(path)
    return plugin_variables(plugin_path(), path)


def _check_policy(path: Path) -> None:
    policy = read_policy(path)
    try:
        check_knobs(policy.knobs)
    except OverlapseError as error:
        raise OverlapseError(f"policy {path}: {error}") from None
    for number, rule in enumerate(policy.rules, 1):
        if rule.registered is not None:
            raise OverlapseError(
                f"policy {path}: rule {number} ({rule}) depends on whether a buffer is registered. "
                "Each rank works that out for itself, and ranks that differ would hang. "
                "Write -1 in the column `registered`."
            )
    if policy.bucket_bytes:
        say(
            f"{path} advises buckets of {format_size(policy.bucket_bytes)}, "
            "which overlapse leaves to the script. In DDP that is "
            f"bucket_cap_mb={policy.bucket_bytes / 2**20:g}."
        )
