"""The causes that `trace` can name, each with its words and its remedy."""

from typing import NamedTuple


class Cause(NamedTuple):
    title: str
    evidence: str  # For a step, on the rank that loses most.
    remedy: str
    least: float = 0.05  # The share of the step from which it is named.
    judged: str = "median"  # By which step: the median, the mean, or the mean of the later ones.


CAUSES = {
    "input": Cause(
        "The input pipeline",
        "The {device} has no work for {lost} a step while the host is in {name}.",
        "Load in the background (DataLoader's num_workers and prefetch_factor), or prepare the "
        "data beforehand.",
        judged="later",
    ),
    "garbage collection": Cause(
        "Garbage collection",
        "Python's collector holds up the {device} in {steps}, for {lost} a step on average.",
        "Call gc.freeze() after set-up. Or call gc.disable(), and gc.collect() on all ranks in the "
        "same step.",
        judged="mean",
    ),
    "checkpoint": Cause(
        "Saving checkpoints",
        "{name} holds up the {device} in {steps}, for {lost} a step on average.",
        "Save less often, or with torch.distributed.checkpoint.async_save. If the job saves more "
        "rarely than in these steps, the saving is that much smaller.",
        judged="mean",
    ),
    "logging": Cause(
        "Logging",
        "The {device} has no work while the host is in {name}: in {steps}, for {lost} a step on "
        "average.",
        "Log less often, or from another thread (logging.handlers.QueueHandler).",
        judged="mean",
    ),
    "compiling": Cause(
        "Compiling",
        "torch.compile holds up the {device} in {steps}, for {lost} a step on average.",
        "If the job is still warming up, record later steps (profile's --skip). Otherwise "
        "TORCH_LOGS=recompiles says why it compiles again.",
        judged="mean",
    ),
    "allocator": Cause(
        "Allocating memory",
        "The GPU has no work for {lost} a step during calls such as {name}.",
        "Remove torch.cuda.empty_cache() from the loop. If memory is nearly full or shapes vary, "
        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        judged="mean",
    ),
    "pause": Cause(
        "A pause of the host",
        "The host starts no work for up to {pause}, in {steps}.",
        "Look at what the script does there. A profile with with_stack=True, or a record_function "
        "around the suspect, names it.",
        judged="later",
    ),
    "copies": Cause(
        "Copies between host and GPU",
        "Copies ({count} a step) take {lost} with no compute beside them.",
        "Copy less, or from pinned memory on a stream of its own, a step ahead.",
    ),
    "sync": Cause(
        "Host synchronisation",
        "The host waits for the GPU {times} a step{reads}. It cannot queue work ahead, so "
        "the GPU has none for {lost}.",
        "Keep values on the GPU: avoid .item(), .cpu(), print(tensor) and `if tensor` in the step, "
        "and read results every so many steps.",
    ),
    "host": Cause(
        "A host too slow to keep the {device} busy",
        "The {device} has no work for {lost} a step, in short gaps between {count} {kernels}. "
        "{profiler}",
        "Run fewer and larger {kernels}: a larger batch, no Python loops over tensors, a fused "
        "optimizer, torch.compile{graphs}.",
        least=0.1,
    ),
    "queued kernels": Cause(
        "Queued kernels that do not start",
        "For {lost} a step the host has queued work, and the GPU runs nothing of this rank's.",
        "Check with nvidia-smi whether another process or rank uses that GPU. If none does, fuse "
        "small kernels, or look for a stream that waits for work which the trace lacks.",
        least=0.1,
    ),
    "more work": Cause(
        "More work",
        "It computes {lost} a step longer than the median rank, and runs {kernels} that differ "
        "from that rank's, above all {kernel}.",
        "Give all ranks the same work: batch by the number of tokens, balance stages or experts, "
        "and share out what only one rank does.",
    ),
    "slower kernels": Cause(
        "The same {kernels} running slower",
        "It computes {lost} a step longer than the median rank, in the same {kernels}{shapes}.",
        "{hardware}",
    ),
    "repeated reductions": Cause(
        "Gradients reduced in every micro-batch",
        "Reductions that are done again before the optimizer runs ({count} a step) cost {lost}.",
        "Reduce only in the last micro-batch: DDP's no_sync(), or FSDP2's "
        "set_requires_gradient_sync(False), which takes memory. `overlapse tune --reduce-once` "
        "does it for you.",
    ),
    "repeated gathers": Cause(
        "Parameters gathered again and again",
        "All-gathers of parameters that have not changed ({count} a step) cost {lost}.",
        "If memory allows, keep them: reshard_after_forward=False, and between micro-batches "
        "set_reshard_after_backward(False). `overlapse tune` tries this.",
    ),
    "small buckets": Cause(
        "Tiny gradient buckets",
        "{count} reductions a step, with a median size of {size}, cost {lost}.",
        "Raise DDP's bucket_cap_mb, which `overlapse tune` tries, or shard larger modules.",
    ),
    "unused parameters": Cause(
        "find_unused_parameters",
        "DDP searches the graph for unused parameters and reduces a map of them, which costs "
        "{lost} a step.",
        "Set find_unused_parameters=False, or static_graph=True if the same ones are always "
        "unused.",
        least=0.01,
    ),
    "bubbles": Cause(
        "Pipeline bubbles",
        "Even the busiest rank spends {least} a step in sends and receives, with no compute "
        "beside them.",
        "Use more micro-batches, or an interleaved or zero-bubble schedule.",
    ),
    "link": Cause(
        "A link far below its baseline",
        "Calls ({count} a step) take {ratio} their time in the baseline, and {lost} of the excess "
        "has no compute beside it.",
        "Check the transport and the channels with `overlapse profile --with debug`, and the "
        "machine with `overlapse doctor`.",
    ),
    "exposed gather": Cause(
        "A gather that nothing hides",
        "All-gathers ({count} a step, up to {largest}) run for {lost} with no compute beside them.",
        "Shard each layer by itself, so that the next one's gather runs beside it, and prefetch "
        "(set_modules_to_forward_prefetch).",
        least=0.1,
    ),
    "communication": Cause(
        "Communication that nothing hides",
        "Collectives ({count} a step) move data for {lost} with no compute beside them.",
        "Run `overlapse tune`. Or send less for each sample: a larger batch, gradient "
        "accumulation, or gradients in bf16.",
        least=0.1,
    ),
    "other libraries": Cause(
        "Communication outside NCCL that nothing hides",
        "Kernels such as DeepEP's or a custom all-reduce ({count} a step) run for {lost} with no "
        "compute beside them.",
        "Overlap them with another micro-batch's compute, if that library can. NCCL's settings do "
        "not reach them.",
        least=0.1,
    ),
    "untraced ranks": Cause(
        "Transfer, or waiting for a rank that has no trace",
        "Calls that some rank did not record ({count} a step) run for {lost} with no compute "
        "beside them.",
        "Trace every rank to tell the two apart.",
        least=0.1,
    ),
    "jitter": Cause(
        "Ranks that are late by turns",
        "Different ranks come last to different calls, so even the busiest waits {least} a step.",
        "Give each rank cores of its own and inputs of the same size, or meet less often.",
        least=0.1,
    ),
}
ON_GPU = {
    "device": "GPU",
    "kernels": "kernels",
    "graphs": " or CUDA graphs",
    "hardware": "Check that GPU's clock, temperature and power limit (nvidia-smi -q -d "
    "PERFORMANCE), and whether another process uses it.",
}
ON_CPU = {
    "device": "CPU",
    "kernels": "operators",
    "graphs": "",
    "hardware": "Check that rank's number of threads, and whether another process uses its cores.",
}


def cause_title(name: str, on_cpu: bool) -> str:
    return CAUSES[name].title.format_map(ON_CPU if on_cpu else ON_GPU)
