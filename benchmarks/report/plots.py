"""The plots. Each is a function of plain data, whose fingerprint goes into the picture to tell when it is stale."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from benchmarks.report.results import Run
from benchmarks.report.sections import ONE_SHAPE, Sections, SpeedUps

# How far the bars of a series lie from the middle of their row.
SHIFTS = {"Flux": -0.2, "Wan": 0.2, ONE_SHAPE: 0}
# For each method and number of tokens, the speed-up and the error.
Curves = dict[str, dict[int, tuple[float, float]]]


@dataclass(frozen=True)
class Plot:
    draw: Callable[[Any], Figure]
    data: Any

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.data).encode()).hexdigest()

    def save(self, path: Path) -> None:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "figures", "font.size": 9}):
            self.draw(self.data).savefig(path, metadata={"Date": None, "Description": self.fingerprint})


def _draw_bars(panels: dict[str, SpeedUps]) -> Figure:
    heights = [max(1, len(panel)) for panel in panels.values()]
    figure = Figure(figsize=(10, 1 + sum(heights) / 5), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    for axes, (title, panel) in zip(all_axes, panels.items(), strict=True):
        for series, shift in SHIFTS.items():
            found = {row + shift: item[series] for row, item in enumerate(panel.values()) if series in item}
            axes.barh(list(found), [ratio - 1 for ratio in found.values()], 0.4, left=1, label=series)
        axes.set(title=title, xscale="log", ylim=(len(panel) - 0.4, -0.6))
        axes.set_yticks(range(len(panel)), [label.replace("`", "") for label in panel])
        axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)), major_formatter="{x:g}")
        axes.tick_params(labelbottom=True)
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", alpha=0.3)
    all_axes[0].legend()
    return figure


def speed_ups(sections: Sections) -> Plot:
    panels = {"upstream 0.2.44": sections.over_upstream, "plain PyTorch in bfloat16": sections.over_plain}
    return Plot(_draw_bars, {f"Speed, as a multiple of {other}": dict(panel) for other, panel in panels.items()})


def _draw_curves(panels: dict[str, Curves]) -> Figure:
    figure = Figure(figsize=(10, 4 * len(panels)), layout="constrained")
    for (head_dim, curves), (speed, loss) in zip(panels.items(), figure.subplots(len(panels), 2), strict=True):
        lengths = list(next(iter(curves.values())))
        for method, points in curves.items():
            # The default's line runs along the two that it chooses between.
            style = {"linewidth": 7, "alpha": 0.4} if method == "int8_attention" else {"marker": "."}
            speed.plot(list(points), [speed_up for speed_up, _ in points.values()], label=method, **style)
            loss.plot(list(points), [100 * error for _, error in points.values()], **style)
        for axes, title in ((speed, "speed, as a multiple of cuDNN's"), (loss, "error against float64, in percent")):
            axes.set(title=f"Heads of {head_dim}: {title}", xlabel="tokens", xscale="log", yscale="log")
            axes.set_xticks(lengths, [f"{tokens:,}" for tokens in lengths], fontsize=7)
            axes.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
            axes.minorticks_off()
            axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def attention_sweep(run: Run) -> Plot:
    """The first method is the baseline."""
    panels: dict[str, Curves] = {}
    baseline = next(iter(run.ours["error"])).split("/")[1]
    for key, error in run.ours["error"].items():
        head_dim, method, tokens = key.split("/")
        speed_up = run.figure(f"{head_dim}/{baseline}/{tokens}") / run.figure(key)
        panels.setdefault(head_dim, {}).setdefault(method, {})[int(tokens)] = speed_up, error
    return Plot(_draw_curves, panels)
