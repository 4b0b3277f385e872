"""The table and the chart of `make bench`."""

import itertools
import math
from typing import NamedTuple

_OURS = ("trainstream", "OffloadAdamW")


class Row(NamedTuple):
    measure: str
    unit: str
    setup: str
    figure: float | str
    ratio: str | None = None

    def markdown(self, shows_measure=True):
        figure = self.figure
        if not isinstance(figure, str):
            figure = f"{figure:,.{int(figure < 100 and self.unit == 'ms')}f} {self.unit}"
        return f"| {self.measure * shows_measure} | {self.setup} | {figure} | {self.ratio or ''} |"


def write(folder, rows, machine, versions):
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row.measure)]
    table = [row.markdown(row is group[0]) for group in groups for row in group]
    caveat = " Speed on a GPU is unmeasured." if machine.endswith("no GPU") else ""
    text = [
        "# Results\n",
        "`make bench` writes this page. [Benchmarks](benchmarks.md) has the methods.\n",
        f"{machine}.{caveat}\n\n{versions}.\n",
        "![The table below, as bars](results.svg)\n",
        "A ratio is a row's figure over that of the first row of ours, with quartiles in brackets.\n",
        "| Measure | Set-up | Figure | Ratio |\n|---|---|---|---|",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text("\n".join([*text, *table]) + "\n")
    _draw(groups, machine, folder / "results.svg")


def _draw(groups, machine, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    groups = [[row for row in group if not isinstance(row.figure, str)] for group in groups]
    groups = [group for group in groups if group]
    lines = math.ceil(len(groups) / 2)
    figure = Figure(figsize=(12, 2.4 * lines + 0.4), layout="constrained")
    figure.suptitle(machine, fontsize=10)
    for index, group in enumerate(groups):
        axes = figure.add_subplot(lines, 2, index + 1)
        colours = ["#1f6feb" if row.setup.startswith(_OURS) else "#a8b1bb" for row in group]
        bars = axes.barh([row.setup for row in group], [row.figure for row in group], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        better = "more" if group[0].unit == "tokens/s" else "less"
        axes.set_title(f"{group[0].measure}\n{group[0].unit}, {better} is better", fontsize=10, loc="left")
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "results"}):
        figure.savefig(path, metadata={"Date": None})
