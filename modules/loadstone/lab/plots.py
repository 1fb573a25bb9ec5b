"""What the lab draws: quality against size and speed, a calibration's layers, and runs against their context."""

from collections.abc import Sequence
from statistics import fmean

from loadstone.lab.charts import AMBER, BLUE, TEAL, VIOLET, Axis, Chart, CountAxis
from loadstone.lab.comparisons import Comparison
from loadstone.lab.layers import OUTLIER_FACTOR, Layer
from loadstone.lab.measurements import Measurement
from loadstone.training.scoreboard import KINDS, Scoreboard
from loadstone.units import GIB, MIB

_LEAST_KL = 0.001
_KIND_COLOURS = {"vector": BLUE, "lora": VIOLET, "deep": AMBER, "shallow": TEAL}


def quality_charts(comparison: Comparison, chosen: Measurement | None) -> list[Chart]:
    rows = comparison.rows
    if comparison.reference:
        losses = [one.mean_kl or 0 for one in rows]
        up = Axis.log(f"KL from the reference. Lower is better, down to {_LEAST_KL}", [0, *losses], _LEAST_KL)
    else:
        losses = [one.perplexity for one in rows]
        up = Axis.linear("Perplexity. Lower is better", losses)
    unit, scale = ("GiB", GIB) if max(one.file_bytes for one in rows) > 2 * GIB else ("MiB", MIB)
    sizes, speeds = [one.file_bytes / scale for one in rows], [one.reply_tokens_per_second or 0 for one in rows]
    charts = []
    for what, title, values in (("size", f"File, in {unit}", sizes), ("speed", "Reply, in tokens a second", speeds)):
        charts.append(Chart(f"Quality against {what}", Axis.linear(title, values), up))
        points = zip(rows, values, losses, strict=True)
        charts[-1].dots([(comparison.label(one), x, y, one == chosen) for one, x, y in points])
    return charts


def layer_charts(layers: Sequence[Layer]) -> list[Chart]:
    across = Axis.linear("Layer", [len(layers) - 1], least_step=1)
    largest, median = [layer.largest_input for layer in layers], [layer.median_input for layer in layers]
    inputs = Chart(
        "The inputs of each layer", across, Axis.log("Size of the linear layers' inputs", largest + median, 1e-3)
    )
    inputs.lines("Median", TEAL, [*enumerate(median)])
    inputs.lines("Largest", AMBER, [*enumerate(largest)])
    shares = [100 * layer.outlier_share for layer in layers]
    up = Axis.linear(f"Channels over {OUTLIER_FACTOR} times the median, in %", shares, least_step=0.1)
    outliers = Chart("The outliers of each layer", across, up)
    outliers.lines("Outliers", AMBER, [*enumerate(shares)])
    cached = [(at, layer.keys, layer.values) for at, layer in enumerate(layers) if layer.keys and layer.values]
    if not cached:
        return [inputs, outliers]
    up = Axis.linear("Least and greatest in the cache", [end for _, keys, values in cached for end in (*keys, *values)])
    cache = Chart("The keys and values of each layer", across, up)
    cache.lines("Values", TEAL, *([(at, values[end]) for at, _, values in cached] for end in (0, 1)))
    cache.lines("Keys", AMBER, *([(at, keys[end]) for at, keys, _ in cached] for end in (0, 1)))
    return [inputs, outliers, cache]


def scoreboard_chart(board: Scoreboard) -> Chart:
    """A point for each run. Each kind's line goes through the mean of its runs that take the same context."""
    points = [(row.kind, (row.name, row.context_tokens, row.loss)) for row in board.rows if row.loss is not None]
    across = CountAxis.covering("Tokens of context that it takes", [x for _, (_, x, _) in points])
    up = Axis.linear("Loss. Lower is better", [y for _, (_, _, y) in points], 0.001, zero=False)
    chart = Chart("The loss against the context", across, up)
    chart.levels([point for kind, point in points if kind == "baseline"])
    for kind, colour in _KIND_COLOURS.items():
        if own := [point for its_kind, point in points if its_kind == kind]:
            means = [(at, fmean(y for _, x, y in own if x == at)) for at in sorted({x for _, x, _ in own})]
            chart.marks(KINDS[kind], colour, own, means)
    return chart
