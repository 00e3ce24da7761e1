"""Which GPU kernels communicate, by their names. To teach overlapse another, add it to _OTHERS."""

import re

_NCCL = re.compile(r"(?:void )?(?:\w+::)*(?:nccl|rccl|msccl)\w*kernel", re.IGNORECASE)
_EXPERTS = r"(?:deep_?ep|dpsk::ep|hybrid_ep|pplx)\w*::.*"
_ALL = r"(?:(?<![a-zA-Z])all|All)_?"
# Searched for in a kernel's name, without its template's and its own arguments. The first counts.
_OTHERS = {
    # Inductor names a kernel after the operators beside it, and a fused product is mostly compute.
    "": r"^triton_|(?i:gemm|matmul)|get_dispatch_layout|permute",
    "moe_notify": _EXPERTS + r"(?:notify|barrier|device_sync|clean_low_latency)",
    "moe_dispatch": _EXPERTS + r"dispatch(?!\w*epilogue)|[mM]oeA2ADispatch|EpDispatch",
    "moe_combine": _EXPERTS + r"combine(?!\w*epilogue)|[mM]oeA2ACombine|EpCombine",
    "all_reduce": _ALL + r"[rR]educe|cross_device_reduce|quickreduce",
    "all_gather": _ALL + r"[gG]ather",
    "reduce_scatter": r"[rR]educe_?[sS]catter",
    "all_to_all": _ALL + r"(?:[tT]o|2)_?[aA]ll",
    "broadcast": r"multimem_broadcast",
    "barrier": r"symmetric_memory::(?:barrier|\w+_signal)_kernel|^nvshmem|^barrier_on_stream",
}


def is_nccl(kernel: str) -> bool:
    return bool(_NCCL.match(kernel))


def other_collective(kernel: str) -> str:
    """What a kernel of DeepEP, vLLM, symmetric memory or the like carries out; else empty."""
    if is_nccl(kernel):
        return ""
    name = re.split(r"[<(]", kernel.removeprefix("void ").replace("(anonymous namespace)", ""))[0]
    return next((ours for ours, pattern in _OTHERS.items() if re.search(pattern, name)), "")
