"""The generated parts of docs/performance.md, and the speed-ups in them that its plot draws."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchmarks.report import rows
from benchmarks.report.markdown import beside, duration, percent, ratio, seconds, table, three_digits
from benchmarks.report.results import Results, Run

# For each row's label, its speed-up in each series that has one.
SpeedUps = dict[str, dict[str, float]]
ONE_SHAPE = "as named"
UPSTREAM = "against upstream"

STEP = """## A sampler step in ComfyUI

From `benchmarks/step.py`: ComfyUI's own models with random weights, at their real size but for Wan, which has 4 of
its 40 blocks. Upstream's figures are in brackets. The error is against bfloat16 with no options, and working memory is
what sampling holds besides the weights."""
SHAPES = """## Other models' shapes

From `benchmarks/shapes.py`, which has the sizes. The peers are cuDNN and SageAttention for attention, torch's bfloat16
for linear layers, and `torch.compile` with Inductor for the fused ops."""


class Sections:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.measure, self.other_ops = results.run("measure"), results.run("other_ops")
        self.over_upstream: SpeedUps = defaultdict(dict)
        self.over_plain: SpeedUps = defaultdict(dict)
        self.text = {
            "setups": self.setups(),
            "fused": self.fused(),
            "linear": self.beside_torch("Layer", rows.LINEAR),
            "attention": self.beside_torch("Op", rows.ATTENTION),
            "attention accuracy": self.attention_accuracy(),
            "vae": self.one_shape(rows.VAE),
            "decoding": self.one_shape(rows.DECODING),
            "adapters": self.one_shape(rows.ADAPTERS),
            "meshes": self.meshes(),
            "cpu": self.on_a_cpu(results.run("cpu_ops")),
            "host": table(["Call", "µs", UPSTREAM], (self.host(*row) for row in rows.HOST.items())),
            "block": self.block(),
            "step": self.if_measured("step", STEP, self.step),
            "shapes": self.if_measured("shapes", SHAPES, self.shapes),
        }

    def timed(self, run: Run, key: str, label: str, series: str) -> list[str]:
        """The cells of a time and its speed-up over upstream, which does not apply to torch's own rows."""
        speed_up = None if key.startswith("torch/") else run.speed_up(key)
        if speed_up:
            self.over_upstream[label][series] = speed_up
        return [duration(run.figure(key)), ratio(speed_up)]

    def setups(self) -> str:
        files = defaultdict(list)
        for name, data in sorted(self.results.files.items()):
            hardware = data.get("cpu") or data["gpu"].replace("cpu", "a CPU")
            setup = hardware, *(data.get(key, "") for key in ("system", "torch", "comfy_kitchen"))
            files[setup].append(f"`{name}`")
        header = ["Hardware", "System", "torch", "comfy-kitchen", "Files in `benchmarks/results/`"]
        return table(header, ([*setup, ", ".join(names)] for setup, names in files.items()))

    def fused(self) -> str:
        header, lines = ["Op"], {op: [f"`{op}`"] for op in rows.FUSED}
        for model, series in rows.MODELS.items():
            header += [f"{series}, µs", UPSTREAM, "against plain PyTorch"]
            plain = {row["op"]: row["speed_up"] for row in self.results.run(f"bench-{model}").ours["ops"]}
            for op, line in lines.items():
                line += [*self.timed(self.measure, f"{op}/{model}", line[0], series), ratio(plain.get(op))]
                if op in plain:
                    self.over_plain[line[0]][series] = plain[op]
        label = "`stochastic_rounding_fp8`, of the MLP's weight"
        last = [label, "", "", "", *self.timed(self.measure, "stochastic_rounding_fp8", label, "Wan"), ""]
        bandwidth = self.measure.ours["copy_bytes_per_second"] / 1e12
        return f"{table(header, [*lines.values(), last])}\n\nThe card copies {bandwidth:.2f} TB/s."

    def beside_torch(self, title: str, labels: dict[str, str]) -> str:
        """The first of `labels` is torch's own."""
        rtx_30, baseline = self.results.run("measure-arch86", "measure-upstream"), next(iter(labels))
        shown = [(self.measure, key, label) for key, label in labels.items()]
        shown += [
            (rtx_30, key, f"{labels[key]}, with the kernels of an RTX 30")
            for key in labels
            if key in rows.ALSO_AS_RTX_30
        ]
        header, lines = [title], {label: [label] for _, _, label in shown}
        for model, series in rows.MODELS.items():
            header += [f"{series}, µs", UPSTREAM]
            plain_us = self.measure.figure(f"{baseline}/{model}")
            for run, key, label in shown:
                lines[label] += self.timed(run, f"{key}/{model}", label, series)
                if key not in (baseline, *rows.FEWER_ROWS_THAN_TORCH):
                    self.over_plain[label][series] = plain_us / run.figure(f"{key}/{model}")
        return table(header, lines.values())

    def attention_accuracy(self) -> str:
        run, ops, models = self.results.run("attention_accuracy"), ("int8_attention", "sol_attn"), rows.MODELS.values()

        def both(key: str, show: Callable[[float], str]) -> str:
            theirs = run.upstream.get("figures", {}).get(key)
            return beside(show(run.figure(key, "figures")), "" if theirs is None else show(theirs))

        errors = (
            [label, *(both(f"error/{op}/{key}", lambda error: f"{100 * error:.2f}") for op in ops)]
            for key, label in rows.HARD_INPUTS.items()
        )
        memory = (
            [label, *(both(f"MiB/{key}/{model}", "{:,.0f}".format) for model in models)]
            for key, label in rows.ATTENTION_MEMORY.items()
        )
        first = table(["Error, %", *(f"`{op}`" for op in ops)], errors)
        return f"{first}\n\n{table(['Peak memory with the result, MiB', *models], memory)}"

    def line(self, key: str, label: str) -> list[str]:
        run = self.other_ops if key.startswith(rows.SUBJECTS) else self.measure
        return [label, *self.timed(run, key, label, ONE_SHAPE)]

    def one_shape(self, labels: dict[str, str]) -> str:
        return table(["Op", "Time, µs", UPSTREAM], (self.line(*row) for row in labels.items()))

    def meshes(self) -> str:
        on_cpu = self.results.run("other_ops-cpu").ours["us"]
        lines = ([*self.line(key, label), seconds(on_cpu.get(key))] for key, label in rows.MESHES.items())
        return table(["Op", "Time, µs", UPSTREAM, "On a CPU, s"], lines)

    def on_a_cpu(self, run: Run) -> str:
        ops, dtypes = (
            list(dict.fromkeys(part)) for part in zip(*(key.split("/") for key in run.ours["us"]), strict=True)
        )

        def cells(key: str) -> list[str]:
            return [three_digits(run.figure(key) / 1e3), ratio(run.speed_up(key))]

        header = ["Op", *(cell for dtype in dtypes for cell in (f"{dtype}, ms", UPSTREAM))]
        return table(
            header, ([f"`{op}`", *(cell for dtype in dtypes for cell in cells(f"{op}/{dtype}"))] for op in ops)
        )

    def host(self, key: str, label: str) -> list[str]:
        return [label, duration(self.measure.figure(key)), ratio(self.measure.speed_up(key))]

    def block(self) -> str:
        runs, lines = {series: self.results.run(f"demo-{model}") for model, series in rows.MODELS.items()}, []
        plain = next(iter(rows.BLOCK))
        for key, label in rows.BLOCK.items():
            times, wan = [run.figure(key, "rows")["ms"] for run in runs.values()], runs["Wan"].figure(key, "rows")
            memory = f"{wan['weights_mib']:,.0f}", f"{wan['peak_mib']:,.0f}"
            lines.append([label, *map(three_digits, times), *memory, percent(wan["error"])])
            if key != plain:
                for (series, run), ms in zip(runs.items(), times, strict=True):
                    self.over_plain[f"demo: {label}"][series] = run.figure(plain, "rows")["ms"] / ms
        header = ["Two blocks", *(f"{series}, ms" for series in runs), "Wan's weights, MiB", "Wan's peak memory, MiB"]
        return table([*header, "Wan's error against plain PyTorch"], lines)

    def if_measured(self, script: str, introduction: str, make_table: Callable[[Run], str]) -> str:
        tables = [make_table(run) for run in self.results.runs_of(script)]
        return "\n\n".join([introduction, *tables]) if tables else ""

    def step(self, run: Run) -> str:
        columns: dict[str, Callable[[float], str]] = {
            "ms": duration,
            "error": percent,
            "working_mib": "{:,.0f}".format,
            "warm_up_s": lambda value: f"{max(0.0, value):.1f}",
            "new_prompt_s": lambda value: f"{max(0.0, value):.1f}",
        }
        lines = []
        for key, ours in run.ours["rows"].items():
            theirs = run.upstream.get("rows", {}).get(key)
            ms, *others = (beside(show(ours[name]), theirs and show(theirs[name])) for name, show in columns.items())
            lines.append([key.replace("/", ", "), ms, ratio(theirs and theirs["ms"] / ours["ms"]), *others])
        caption = f"With {_options(run.ours)}" + (f"; upstream with {_options(run.upstream)}" if run.upstream else "")
        header = ["Model and format", "ms", UPSTREAM, "Error", "Working memory, MiB", "Warm-up, s", "New prompt, s"]
        return f"{caption}:\n\n{table(header, lines)}"

    def shapes(self, run: Run) -> str:
        times, lines = run.ours["us"], []
        for key in (key for key in times if key.count("/") == 1):
            peers = {name.rpartition("/")[2]: us for name, us in times.items() if name.startswith(f"{key}/")}
            over_peers = ", ".join(f"{ratio(us / times[key])} {peer}" for peer, us in peers.items())
            lines.append([key.replace("/", ", "), duration(times[key]), ratio(run.speed_up(key)), over_peers])
        return table(["Op and shape", "Time, µs", UPSTREAM, "against peers"], lines)


def _options(output: dict[str, Any]) -> str:
    """As they were given to step.py."""
    given = {name: value for name, value in output.get("options", {}).items() if value and value != "resident"}
    flags = " ".join(f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items())
    return f"`{flags}`" if flags else "no options"
