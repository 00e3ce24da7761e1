"""The terms that a report defines. It opens offline, so it cannot link to the manual's glossary."""

import re

TERMS = {
    "Rank": "One process of a job. It usually has a GPU to itself.",
    "Collective": "A call that all ranks of a group make together, such as an all-reduce.",
    "Algorithm": "The route that a collective's data takes between the ranks, such as a ring or a "
    "tree.",
    "Protocol": "How NCCL tells a rank that data has arrived. `ll` has the lowest latency, "
    "`simple` has the highest bandwidth, and `ll128` lies between them.",
    "Channel": "One of the parallel parts into which NCCL splits a collective. Each occupies one "
    "of the GPU's multiprocessors (SMs), so more channels move data faster and leave less for "
    "compute.",
    "Setting": "The algorithm, protocol and channel count of a call. `ring/ll128/4ch` is the ring "
    "algorithm with the LL128 protocol on 4 channels. NCCL chooses any part that is left out.",
    "Default": "What NCCL and PyTorch do without overlapse.",
    "Knob": "An option of DDP or FSDP2 that overlapse can change while the job runs.",
    "Bucket": "Gradients that are reduced together, in one all-reduce.",
    "Policy": "A choice of knobs, of launch-time variables, and of a setting for each call. It is "
    "saved as `policy.conf`.",
    "Proxy": "A small stand-in for a training step, made of matrix products and real collectives.",
    "Block": "A short stretch of timing. The things being compared each run for one in turn, in a "
    "random order, so that a drift of the machine favours none of them.",
    "Speed-up": "The default's time divided by the new time. At 1.25x a step takes 20% less time.",
    "95% interval": "The range in which the true value probably lies, given the noise of the "
    "timings. A gain counts only if its whole interval is a gain: above 1, for a speed-up.",
    "Bus bandwidth": "A collective's size over its time, scaled as in nccl-tests so that it can "
    "be compared with a link's speed at any number of ranks.",
    "Exposed": "Communication with no compute running beside it, including any wait for a later "
    "rank.",
}


def terms_in(text: str) -> dict[str, str]:
    found = (term for term in TERMS if re.search(rf"(?i)\b{term}s?\b(?! group)", text))
    return {term: TERMS[term] for term in found}
