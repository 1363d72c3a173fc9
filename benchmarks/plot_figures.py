"""Draw the tables of docs/performance.md, so that the plot never has other figures than the page.

    python benchmarks/plot_figures.py docs/performance.md docs/performance.svg

This needs matplotlib, and no GPU.
"""

from __future__ import annotations

import argparse
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

# By the first word of a column of times: what its bars are called, and how far they lie from the middle of their row.
SERIES = {"Flux": ("Flux", -0.2), "Wan": ("Wan", 0.2), "Time": ("as named", 0)}
PLAIN = ("torch's", "plain PyTorch")

Table = list[list[str]]
# For each row's name, its speed-up in each series that has one.
SpeedUps = dict[str, dict[str, float]]


def tables(page: str) -> Iterator[Table]:
    for block in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        lines = (line for line in block.splitlines() if not line.startswith("|---"))
        yield [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines]


def number(cell: str) -> float:
    return float(cell.replace(",", "").removesuffix("x"))


def speed_ups(page: str) -> tuple[SpeedUps, SpeedUps]:
    """Against the release, and against plain PyTorch where that is a column or a table's first row."""
    over_release: SpeedUps = {}
    over_plain: SpeedUps = {}
    for header, *rows in tables(page):
        for column, title in enumerate(header):
            if not (model := re.fullmatch(rf"({'|'.join(SERIES)}), [µm]s", title)):
                continue
            for row in (row for row in rows if row[column]):
                name = row[0] if header[0] != "Block" else f"block: {row[0]}"
                beside = dict(zip(header[column + 1 : column + 3], row[column + 1 :], strict=False))
                for other, panel in (("the release", over_release), ("plain PyTorch", over_plain)):
                    if cell := beside.get(f"against {other}"):
                        panel.setdefault(name, {})[model[1]] = number(cell)
                # A layer of a few rows does less work than the first row's.
                if rows[0][0].startswith(PLAIN) and row is not rows[0] and not re.search(r"\d rows?$", name):
                    over_plain.setdefault(name, {})[model[1]] = number(rows[0][column]) / number(row[column])
    return over_release, over_plain


def fingerprint(page: str) -> str:
    """Goes into the picture, so that a test can tell when that is out of date."""
    return hashlib.sha256(repr(speed_ups(page)).encode()).hexdigest()


def plot(page: str, path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "figures", "font.size": 9})
    panels = speed_ups(page)
    heights = [len(panel) for panel in panels]
    figure, all_axes = pyplot.subplots(
        2, sharex=True, height_ratios=heights, figsize=(10, 1 + sum(heights) / 5), layout="constrained"
    )
    for axes, panel, other in zip(all_axes, panels, ("release 0.2.44", "plain PyTorch in bfloat16"), strict=True):
        for series, (label, shift) in SERIES.items():
            found = {row + shift: item[series] for row, item in enumerate(panel.values()) if series in item}
            axes.barh(list(found), [ratio - 1 for ratio in found.values()], 0.4, left=1, label=label)
        axes.set(title=f"Speed on an H100, as a multiple of {other}", xscale="log", ylim=(len(panel) - 0.4, -0.6))
        axes.set_yticks(range(len(panel)), list(panel))
        axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)), major_formatter="{x:g}")
        axes.tick_params(labelbottom=True)
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", alpha=0.3)
    all_axes[0].legend()
    figure.savefig(path, metadata={"Date": None, "Description": fingerprint(page)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    plot(arguments.page.read_text("utf-8"), arguments.picture)


if __name__ == "__main__":
    main()
