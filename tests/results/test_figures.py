"""The rules that every figure keeps."""

import itertools
import math
import re
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.text import Text

import overlapse
from overlapse.plugin.settings import ALGORITHMS, PROTOCOLS
from overlapse.results import style
from overlapse.results.sentences import as_html

STORED = Path(__file__).parents[1] / "data" / "stored" / "1"
UNIT = re.compile(r"\((µs|ms|s|GB/s|%|x)\)|[Ss]ize|Step|Channels")
SIZES = [2**n for n in range(4, 32)]


def measured(kind, **parameters):
    part = kind(**parameters)
    part.measure()
    return part


def table_file(path, time_us):
    rows = {"collective": "all_reduce", "ranks": 2, "dtype": "fp32", "size_bytes": SIZES}
    pd.DataFrame(rows | {"time_us": list(map(time_us, SIZES))}).to_csv(path, index=False)
    return path


def texts(figure):
    figure.draw_without_rendering()
    return [text.get_text() for text in figure.findobj(Text) if text.get_visible()]


@pytest.mark.parametrize(
    "name", ["Baseline", "Contention", "IterationProxy", "Tuning", "TunedJob", "TraceAnalysis"]
)
def test_figures_have_a_title_a_caption_the_hardware_units_and_readable_numbers(tmp_path, name):
    kind = getattr(overlapse, name)
    if name in ("TunedJob", "TraceAnalysis"):
        result = kind(STORED / "tuned") if name == "TunedJob" else kind()
        assert "ranks sharing one GPU" in result.hardware
    else:
        result = measured(kind, from_run=STORED / "study", out=tmp_path)
    assert result.figure_names
    for figure in map(result.figure, result.figure_names):
        assert figure.get_suptitle()
        assert style.caption(figure).endswith(".")
        assert figure.get_supxlabel() == result.hardware
        assert not [text for text in texts(figure) if re.search(r"\$|\de[-+−]?\d", text)]  # noqa: RUF001
        labels = [label for axes in figure.axes for label in (axes.get_xlabel(), axes.get_ylabel())]
        assert any(labels)
        assert not [label for label in labels if label and not UNIT.search(label)]
        for axes in figure.axes:
            if "size" in axes.get_xlabel():
                assert all(tick.get_text().endswith("B") for tick in axes.get_xticklabels())


def test_settings_differ_in_colour_and_channels_change_none():
    names = ["default", "larger buckets", *PROTOCOLS, *ALGORITHMS]
    names += map("/".join, itertools.product(ALGORITHMS, PROTOCOLS))
    colours = style.palette([*names, "mine", "yours"])
    assert len(set(map(to_rgb, colours.values()))) == len(colours)
    assert style.palette(["ring/ll/4ch"])["ring/ll/4ch"] == colours["ring/ll"]


def test_a_label_is_never_a_formula_and_keeps_its_colour(tmp_path):
    label, file = "$x^{$", table_file(tmp_path / "$y_{$.csv", math.sqrt)
    files = [f"{label}={file}", f"$={file}"]
    baseline = measured(overlapse.Baseline, paths=files, out=tmp_path / "run")
    colours = set()
    for figure in map(baseline.figure, baseline.figure_names):
        assert label in texts(figure)
        colours |= {line.get_color() for line in figure.axes[0].lines if line.get_label() == label}
    assert len(colours) == 1


@pytest.mark.parametrize(("worst", "shown"), [(2**20, "1 MiB"), (2**21, "2 MiB")])
def test_a_heatmap_of_many_sizes_keeps_the_worst(tmp_path, worst, shown):
    default = table_file(tmp_path / "a.csv", lambda size: size * (3 if size == worst else 1))
    files = [str(default), f"ring={table_file(tmp_path / 'b.csv', float)}"]
    baseline = measured(overlapse.Baseline, paths=files, out=tmp_path / "run")
    assert {"3.00", shown, "Default over best (x)"} <= set(texts(baseline.figure("loss")))


def test_show_passes_over_figures_without_data_but_not_over_misspelt_ones(tmp_path, capsys):
    baseline = measured(overlapse.Baseline, from_run=STORED / "study", out=tmp_path)
    baseline.show("loss", "latency")
    assert capsys.readouterr().out.count("Figure(") == 1
    with pytest.raises(overlapse.OverlapseError, match="no data for the figure 'loss'"):
        baseline.figure("loss")
    with pytest.raises(overlapse.OverlapseError, match="unknown figure 'los'"):
        baseline.show("los")


@pytest.mark.parametrize("drawn_between", [False, True])
def test_a_figure_that_was_changed_after_it_was_shown_is_saved_as_changed(drawn_between):
    figure = overlapse.Tuning(from_run=STORED / "study").figure("speedup")
    shown, _ = figure._repr_png_()
    assert style.png(figure) is shown
    figure.axes[0].set_title("mine")
    if drawn_between:
        figure.draw_without_rendering()
    assert style.png(figure) != shown


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_band_is_drawn_and_explained_only_where_there_are_repeats(tmp_path, repeats):
    times = [math.sqrt, math.log][:repeats]
    files = [table_file(tmp_path / f"{time.__name__}.csv", time) for time in times]
    figure = measured(overlapse.Baseline, paths=files, out=tmp_path / "run").figure("bandwidth")
    explained = [text for text in texts(figure) if "middle half" in text]
    assert len(figure.axes[0].collections) == len(explained) == repeats - 1


def test_backticks_become_code_and_markup_stays_text():
    assert as_html("<b>`a<i>`") == "&lt;b&gt;<code>a&lt;i&gt;</code>"
