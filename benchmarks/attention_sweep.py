"""Time and error of attention against the number of tokens, beside cuDNN's.

    python benchmarks/attention_sweep.py sweep.json                   # on a GPU
    python benchmarks/attention_sweep.py sweep.json --plot sweep.svg  # anywhere, with matplotlib

The inputs are a made-up video: smooth along the tokens, with noise, and with keys that resemble their queries. How much
sparse attention loses depends on the data, so read its error as an example.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from measuring import attention_error, microseconds
from torch import Tensor
from torch.nn import attention, functional

import comfy_kitchen as ck

TOKENS = [512, 1024, 2048, 4096, 8192, 16384, 32768, 65536]
HEADS, CHANNELS = 24, 128


def video(tokens: int) -> list[Tensor]:
    """q, k and v as (1, tokens, heads, channels)."""

    def smooth() -> Tensor:
        knots = torch.randn(1, HEADS * CHANNELS, tokens // 128 + 2, device="cuda")
        return functional.interpolate(knots, tokens, mode="linear").mT.unflatten(2, (HEADS, CHANNELS))

    content = 0.7 * smooth()
    return [(x + 0.6 * torch.randn_like(x)).bfloat16().contiguous() for x in (content, content, smooth())]


def by_head(attend: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        return attend(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


METHODS: dict[str, Callable[..., Tensor]] = {
    "cuDNN, bfloat16": partial(by_head, functional.scaled_dot_product_attention),
    "int8_attention": partial(by_head, ck.int8_attention),
    "sol_attn, tau=0": partial(ck.sol_attn, tau=0.0),
    "sol_attn, tau=1": ck.sol_attn,
    "sol_attn, tau=1, token_aug=128": partial(ck.sol_attn, token_aug=128),
}


@torch.inference_mode()
def sweep() -> dict[str, list[tuple[int, float, float]]]:
    results: dict[str, list[tuple[int, float, float]]] = {name: [] for name in METHODS}
    for tokens in TOKENS:
        tensors = video(tokens)
        for name, method in METHODS.items():
            error, time = attention_error(method(*tensors), *tensors), microseconds(partial(method, *tensors), 5)
            results[name].append((tokens, time, error))
            print(f"{tokens:6} {name:32}{time:10.1f} us{error:8.2%}", flush=True)
    return results


def plot(results: dict[str, list[tuple[int, float, float]]], path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sweep"})
    figure, (speed, loss) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    baseline = next(iter(results.values()))
    for name, rows in results.items():
        speed.plot(TOKENS, [base[1] / row[1] for base, row in zip(baseline, rows, strict=True)], "o-", label=name)
        loss.plot(TOKENS, [100 * row[2] for row in rows], "o-")
    for axes, title in ((speed, "Speed, as a multiple of cuDNN's"), (loss, "Error against float64, in percent")):
        axes.set(title=title, xlabel="tokens", xscale="log", yscale="log")
        axes.set_xticks(TOKENS, [f"{tokens:,}" for tokens in TOKENS], fontsize=8)
        axes.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    speed.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="draw the results into this file, and measure nothing")
    arguments = parser.parse_args()
    if arguments.plot:
        plot(json.loads(arguments.results.read_text()), arguments.plot)
    else:
        torch.manual_seed(0)
        arguments.results.write_text(json.dumps(sweep()))


if __name__ == "__main__":
    main()
