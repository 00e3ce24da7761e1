import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from made_traces import call, compute, document, event, inspector_line, shared
from overlapse import OverlapseError
from overlapse.core.dtypes import dtype_of
from overlapse.core.sources import Unreadable
from overlapse.traces.read import read_trace, read_traces

# Text that looks like the structure around it.
DECOYS = st.lists(
    st.sampled_from(
        ["},{", "},\n  {", "}]", "]", '"', "\\", '"traceEvents": [', '"cat": "kernel"', "é😀", "x"]
    ),
    max_size=4,
).map("".join)
VALUES = st.recursive(
    DECOYS | st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(DECOYS | st.just("traceEvents"), inner, max_size=2)
    ),
    max_leaves=6,
) | st.just([{"cat": "kernel", "ts": 1, "dur": 1}] * 3)
EVENTS = st.builds(
    lambda category, name, ts, dur, extra: event(category, name, ts, dur, extra=extra),
    st.sampled_from(["kernel", "kernel", "Kernel", "cpu_op", "gpu_user_annotation", "new"]),
    DECOYS | DECOYS.map("ncclKernel_{}".format),
    st.floats(0, 1e13),
    st.integers(0, 10**6),
    VALUES,
)


def laid_out(value, chance):
    """JSON with any key order, spacing and escapes."""

    def gap():
        return chance.choice(["", "", " ", "\n  ", "\r\n", "\t"])

    if isinstance(value, dict):
        items = chance.sample(list(value.items()), len(value))
        parts = [f"{laid_out(key, chance)}:{laid_out(item, chance)}" for key, item in items]
        text = "{" + ",".join(parts) + gap() + "}"
    elif isinstance(value, list):
        text = "[" + ",".join(laid_out(item, chance) for item in value) + gap() + "]"
    else:
        text = json.dumps(value, ensure_ascii=chance.random() < 0.5)
        if isinstance(value, str) and chance.random() < 0.1:
            text = text.replace("r", "\\u0072")
    return gap() + text + gap()


def kernels_of(trace):
    names = [kind.name for kind in trace.kernel_kinds]
    return [(names[kind], ts, dur) for kind, ts, dur, _ in trace.kernels.tolist()]


@given(
    events=st.lists(EVENTS, max_size=12),
    other=VALUES,
    chance=st.randoms(use_true_random=True),
    block_bytes=st.sampled_from([1, 7, 64, 500, 2**18]),
    encoding=st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    packed=st.booleans(),
)
def test_any_layout_gives_the_events_of_a_full_parse(
    tmp_path_factory, events, other, chance, block_bytes, encoding, packed
):
    whole = document([*events, compute(5, 5)], rank=3, other=other, baseTimeNanoseconds=17)
    text = laid_out(whole, chance)
    path = tmp_path_factory.getbasetemp() / "layout"
    path.write_bytes((gzip.compress if packed else bytes)(text.encode(encoding)))

    trace = read_trace(path, block_bytes)

    parsed = [e for e in json.loads(text)["traceEvents"] if e["cat"].lower() == "kernel"]
    assert kernels_of(trace) == [(e["name"], e["ts"], e["dur"]) for e in parsed]
    assert len(trace.calls) == sum(e["name"].startswith("nccl") for e in parsed)
    assert (trace.rank, trace.base_ns, trace.notes) == (3, 17, [])


@pytest.mark.parametrize("indent", [None, 1])
def test_a_real_trace_laid_out_anew_is_the_same(tmp_path, indent):
    source = shared("captures/nccl-2.30.7/kineto/rank1.json.gz")
    whole = json.loads(gzip.decompress(source.read_bytes()))
    (tmp_path / "t").write_text(json.dumps(whole, indent=indent, sort_keys=True))
    ours, again = read_trace(source), read_trace(tmp_path / "t", 5000)
    assert kernels_of(ours) == kernels_of(again)
    assert ours.calls.tobytes() == again.calls.tobytes()
    on_gpu = ("kernel", "gpu_memcpy", "gpu_memset")
    assert len(ours.kernels) == sum(e.get("cat") in on_gpu for e in whole["traceEvents"])


def test_a_trace_cut_anywhere_is_called_truncated(tmp_path):
    text = json.dumps(document([call(1.5, 2), compute(3, 4.25)], baseTimeNanoseconds=10))
    for length in range(1, len(text)):
        (tmp_path / "t").write_text(text[:length])
        with pytest.raises(Unreadable, match="truncated"):
            read_trace(tmp_path / "t", 64)


@pytest.mark.parametrize("name", ['say "hi" twice', 'one " quote', 'a "}" b', "bad \\x escape"])
@pytest.mark.parametrize("place", [0, 20, 40])
@pytest.mark.parametrize("block_bytes", [100, 2**18])
def test_an_invalid_event_costs_only_itself(tmp_path, name, place, block_bytes):
    events = [compute(n, 1) for n in range(40)]
    events.insert(place, event("python_function", "HERE", 0, 1))
    (tmp_path / "t").write_text(json.dumps(document(events, later=[1])).replace("HERE", name))
    trace = read_trace(tmp_path / "t", block_bytes)
    assert trace.kernels["start_us"].tolist() == list(range(40))
    assert "left out 1 damaged event" in trace.notes[0]


def test_what_profilers_write_in_place_of_json_is_mended(tmp_path):
    events = [event("kernel", "a_b", 1, 2, occupancy=12345), compute("3", "4")]
    data = json.dumps(document(events)).encode().replace(b"12345", b"inf")
    (tmp_path / "t").write_bytes(data.replace(b"a_b", b"a\n\xff").replace(b"}]", b"},]"))
    trace = read_trace(tmp_path / "t")
    assert kernels_of(trace) == [("a \ufffd", 1, 2), ("gemm", 3, 4)]
    assert trace.notes == []


def test_unsound_kernels_are_counted(tmp_path):
    deep = json.dumps(compute(9, 9)).replace("[8, 1, 1]", "[" * 50_000 + "]" * 50_000)
    events = [compute(1, -1), compute(2, None), call(3, 1, count=-5), "DEEP", compute(4, 1)]
    (tmp_path / "t").write_text(json.dumps(document(events)).replace('"DEEP"', deep))
    trace = read_trace(tmp_path / "t")
    assert trace.kernels["start_us"].tolist() == [3, 4]
    assert trace.call_kinds[0].input_bytes is None
    assert [re.search(r"out (\d \w+ \w+)", note)[1] for note in trace.notes] == [
        "2 damaged events",
        "1 damaged kernel",
        "1 damaged description",
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"a,b\n1,2\n", "is no trace of"),
        (b'{"a": 1}', "has no traceEvents"),
        (b'{"traceEvents": 5}', "not a list"),
        (b'{"traceEvents": []}', "no GPU kernel"),
        (b'{"traceEvents": [{"cat": "cpu_op", "name": "gloo:x", "ts": 0, "dur": 1}]}', "no call"),
        (b'{"a": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nested too deeply"),
        (b"[{}]", "NCCL_PROFILE_EVENT_MASK"),
        (b'[{"cat": "COLL"', "truncated"),
        (gzip.compress(b'{"traceEvents": []}', mtime=0)[:-9], "gzip stream ends early"),
        (b"\x1f\x8b" + b"x" * 40, "damaged gzip"),
        (b"PK\x03\x04...", "zip archive"),
        (b"\x80\x04}.", "pickle"),
        (b"host:1:1 [0] NCCL INFO Bootstrap", "NCCL_DEBUG log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_and_the_others_are_used(tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(OverlapseError, match=f"bad .*{cause}"):
        read_traces(tmp_path)
    (tmp_path / "good").write_text(json.dumps(document([call(0, 1)])))
    traces, skipped = read_traces([tmp_path / "*", tmp_path / "good", tmp_path / "absent"])
    assert [trace.path.name for trace in traces] == ["good"]
    assert re.search(f"bad .*{cause}", skipped[0])
    assert skipped[1].endswith("absent does not exist.")


def test_decompression_and_records_are_bounded(tmp_path):
    spaces = gzip.compress(b" " * 2**22)
    (tmp_path / "bomb").write_bytes(spaces * 17)
    with pytest.raises(Unreadable, match="500 times its size"):
        read_trace(tmp_path / "bomb")
    (tmp_path / "long").write_bytes(b'{"coll_perf": "' + b"x" * 2**26)
    with pytest.raises(Unreadable, match="record over 64 MiB"):
        read_trace(tmp_path / "long", 2**24)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["Float", "float", "ncclFloat32"], ("fp32", 4)),
        (["BFloat16", "c10::BFloat16", "ncclBfloat16"], ("bf16", 2)),
        (["Long", "long int", "ncclInt64"], ("int64", 8)),
        (["Char", "signed char", "ncclInt8"], ("int8", 1)),
        (["Float8_e4m3fn", "c10::Float8_e4m3fn", "ncclFloat8e4m3"], ("fp8e4m3", 1)),
        (["ComplexDouble", "c10::complex<double>"], ("complex128", 16)),
        (["Novel"], ("Novel", None)),
    ],
)
def test_types_have_one_name(spellings, expected):
    assert {dtype_of(spelling) for spelling in spellings} == {expected}


@pytest.mark.parametrize("block_bytes", [50, 2**18])
def test_an_inspector_log_keeps_its_whole_records(tmp_path, block_bytes):
    lines = [inspector_line(0, sn, 10 + sn) for sn in range(5)]
    lines[1] = json.dumps(json.loads(lines[1]), indent=2) + "\r\n\r\n"
    (tmp_path / "t").write_text("".join(lines)[:-20])
    trace = read_trace(tmp_path / "t", block_bytes)
    assert trace.calls["time_us"].tolist() == [10, 11, 12, 13]
    assert "truncated" in trace.notes[0]


def test_inspector_records_may_be_gathered_into_an_array(tmp_path):
    (tmp_path / "t").write_text(f"[{inspector_line(0, 0, 5)},{inspector_line(0, 1, 6.0)}]")
    assert read_trace(tmp_path / "t").calls["time_us"].tolist() == [5, 6]


@pytest.mark.parametrize("block_bytes", [30, 2**18])
def test_the_example_profilers_invalid_json(tmp_path, block_bytes):
    (tmp_path / "t").write_text("""[
{"name": "AllGather", "cat": "COLL_API", "ph": "b", "ts": 0.0,
 "args": {"count": 4, "datatype": ncclFloat32, "Stream": (nil)}},
{"name": "AllGather", "cat": "COLL", "ph": "b", "pid": 9, "ts": 5.0, "args": {"SeqNum": 2,
 "CommHash": 18446744073709551615, "Rank": 1, "Count": 4, "Datatype": 7, "Protocol": "LL"}},
{"cat": "GPU", "ph": "b", "args": {"StartGpuClk": 1000, "StopGpuClk": 4000}},
{"cat": "GPU", "ph": "b", "args": {"StartGpuClk": 1000, "StopGpuClk": 0}},
{"cat": "GPU", "ph": "b", "args": {"StartGpuClk": 2000, "StopGpuClk": 7000}},
{"name": "AllGather", "cat": "COLL", "ph": "e", "pid": 9, "ts": 6.0},
{}]""")
    trace = read_trace(tmp_path / "t", block_bytes)
    (kind,) = trace.call_kinds
    assert (kind.group, kind.group_rank, kind.protocol) == (str(2**64 - 1), 1, "ll")
    assert (kind.dtype, kind.input_bytes, kind.output_bytes) == ("fp32", 16, None)
    assert trace.calls[["sequence", "start_us", "time_us"]].tolist() == [(2, 1, 5)]
