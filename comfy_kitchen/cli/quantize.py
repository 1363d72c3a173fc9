"""Turn a safetensors or GGUF checkpoint into a quantized one that ComfyUI loads."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from comfy_kitchen.cli.workload import parse_device
from comfy_kitchen.models import LayerReport, families
from comfy_kitchen.models.budget import parse_size
from comfy_kitchen.models.choice import MIN_SIZE, Choice
from comfy_kitchen.models.comfyui import MIXED_FORMATS
from comfy_kitchen.models.convert import Conversion, work_device
from comfy_kitchen.models.formats import format_names
from comfy_kitchen.models.renaming import needs_renaming


def _path(text: str) -> Path:
    """Windows' "Copy as path" adds quotes, which a script may pass on."""
    return Path(os.path.expanduser(text if os.path.exists(text) else text.strip().strip("\"'")))


def _share(text: str) -> float:
    number = text.strip().replace(",", ".")
    try:
        return float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a share such as 0.05 or 5%, not {text!r}") from None


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("fit: ")) from None


def _layer_formats(texts: list[str] | None) -> dict[str, str]:
    """Spaces or commas separate the rules, and the patterns of one."""
    text = " ".join(texts or ()).replace("'", " ").replace('"', " ")
    rules: dict[str, str] = {}
    rule = r"([^=:]*[^=:\s,;])\s*[=:]\s*([\w-]+)[\s,;]*"
    if texts and (not text.strip() or re.sub(rule, "", text)):
        raise ValueError(f"layer_formats: must be PATTERN=FORMAT, such as 'blocks.*.mlp=nvfp4', not {text!r}")
    for patterns, format in re.findall(rule, text):
        rules.pop(patterns, None)  # so that it comes last
        rules[patterns] = format
    return rules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=_path, metavar="IN", help="a safetensors or GGUF file, an index of shards, or their folder"
    )
    parser.add_argument("target", type=_path, metavar="OUT", help="the safetensors file to write")
    among = f"With --fit, those to choose among ({','.join(MIXED_FORMATS)})"
    parser.add_argument("--format", help=f"{', '.join(format_names())}. {among}")
    parser.add_argument(
        "--fit",
        type=_size,
        metavar="SIZE",
        help="mix formats by their errors, for a file of at most this, such as 12GB",
    )
    parser.add_argument(
        "--layer-formats",
        action="extend",
        nargs="+",
        metavar="PATTERN=FORMAT",
        help="give some layers another format, such as 'blocks.*.mlp=nvfp4'",
    )
    for name, meaning in (("include", "quantize only these layers"), ("exclude", "leave these layers as they are")):
        parser.add_argument(
            f"--{name}", action="extend", nargs="+", metavar="PATTERN", help=f"{meaning}, such as 'blocks.*.mlp'"
        )
    parser.add_argument(
        "--max-error", type=_share, metavar="SHARE", help="leave a layer that would lose more, such as 5%%"
    )
    parser.add_argument(
        "--min-size", type=int, default=MIN_SIZE, metavar="N", help="leave a layer with a shorter side (%(default)s)"
    )
    parser.add_argument("--device", type=parse_device, help="cpu or cuda:N (default: the GPU, if there is one)")
    parser.add_argument(
        "--fp8-inputs",
        action="store_true",
        help="let ComfyUI cast inputs to FP8 too: faster, but it clips large values",
    )
    parser.add_argument(
        "--for-comfyui", action="store_true", help=f"give a diffusers model ComfyUI's names ({families.NAMES})"
    )
    parser.add_argument("--dry-run", action="store_true", help="read only the header, and show what would be done")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _printable(text: str) -> str:
    """A name from a file must neither steer the terminal nor fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


class _Progress:
    """One line that changes on a terminal, and a line for each tenth in a log."""

    def __init__(self) -> None:
        self._is_live, self._shown = sys.stderr.isatty(), 0

    def __call__(self, done: int, whole: int) -> None:
        percent = 100 * done // whole
        if percent > self._shown and (self._is_live or percent // 10 > self._shown // 10):
            line, self._shown = f"{percent:3}% of {_megabytes(whole)}", percent
            with suppress(OSError):  # that nobody reads on is no reason to stop
                print(line, end="\r" if self._is_live and percent < 100 else "\n", file=sys.stderr, flush=True)


@contextmanager
def _cleaning_up_on_termination() -> Iterator[None]:
    """These signals would end Python without removing the partial file."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    handled = [number for number in numbers if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _print_table(reports: list[LayerReport]) -> None:
    matrices = [report for report in reports if len(report.shape) == 2]
    matrices.sort(key=lambda report: re.sub(r"\d+", lambda number: number[0].zfill(9), report.name))
    is_mixed = len({report.format for report in reports if report.format}) > 1
    width = max(len(_printable(report.name)) for report in matrices)
    print(f"{'layer':{width}} {'shape':>14} {'before':>11} {'after':>11} {'error':>7}")
    for report in matrices:
        shape, error = "x".join(map(str, report.shape)), "" if report.error is None else f"{report.error:.2%}"
        sizes = f"{_megabytes(report.bytes_before):>11} {_megabytes(report.bytes_after):>11}"
        note = f"  kept: {report.skipped}" if report.skipped else ""
        note += f"  {report.format}" if is_mixed and report.format else ""
        note += f"  (was {report.source_format})" if report.source_format else ""
        print(f"{_printable(report.name):{width}} {shape:>14} {sizes} {error:>7}{note}")
    for reason, count in Counter(report.skipped for report in reports if len(report.shape) != 2).items():
        print(f"{count} more kept: {reason}")


def _counted(formats: Counter[str]) -> str:
    return ", ".join(f"{count} layer{'s' * (count != 1)} in {name}" for name, count in formats.most_common())


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 on success, 1 if the system refused, and 2 for bad input."""
    options = {name: getattr(arguments, name) for name in ("format", "include", "exclude", "max_error", "min_size")}
    target = arguments.target
    try:
        options |= {"layer_formats": _layer_formats(arguments.layer_formats), "is_mixed": arguments.fit is not None}
        choice = partial(Choice, **options)
        conversion = Conversion(arguments.source, choice, arguments.fp8_inputs, arguments.fit, arguments.for_comfyui)
        if arguments.dry_run:
            reports, after = conversion.preview(target)
        else:
            with _cleaning_up_on_termination():
                reports = conversion.write(target, work_device(arguments.device), arguments.force, _Progress())
            after = os.path.getsize(os.path.realpath(target))
    except FileExistsError:
        return _fail(arguments, f"{target} exists. Pass --force to replace it.", 2)
    except ValueError as error:
        return _fail(arguments, re.sub(r"^(\w+): ", lambda name: f"--{name[1].replace('_', '-')}: ", str(error)), 2)
    except OSError as error:
        return _fail(arguments, f"{error.filename or target}: {error.strerror or error}. Nothing was written.", 1)
    before, formats = conversion.bytes_before, Counter(report.format for report in reports if report.format)
    origins = Counter(report.source_format for report in reports if report.source_format)
    can_be_renamed = needs_renaming(conversion.source.entries)
    if arguments.json:
        name = next(iter(formats)) if len(formats) == 1 else None
        totals: dict[str, object] = {
            "output": str(target),
            "format": name,
            "bytes_before": before,
            "bytes_after": after,
        }
        totals |= {"formats": formats, "source_formats": origins}
        totals |= {"dry_run": arguments.dry_run, "for_comfyui": not (conversion.key_prefix or can_be_renamed)}
        print(json.dumps({**totals, "layers": [dataclasses.asdict(report) for report in reports]}, indent=2))
    else:
        _print_table(reports)
        sizes = f"{_megabytes(before)} to {_megabytes(after)}"
        print(_printable(f"{target}: {_counted(formats) or 'all layers in float'}, {sizes}"))
        if origins:
            print(f"The source was already quantized: {_counted(origins)}. These errors come on top of its own.")
        if conversion.key_prefix:
            print("The file is for load_model. ComfyUI would drop its scales, so it is made not to open there.")
        if can_be_renamed:
            print("It has diffusers' key names. Pass --for-comfyui for a file that ComfyUI runs.")
        if arguments.dry_run:
            print("This was a dry run: nothing was written.")
            if arguments.fit:
                print("It assumes typical errors. Measured ones may give a layer another format.")
    return 0


def _fail(arguments: argparse.Namespace, message: str, status: int) -> int:
    if arguments.json:
        print(json.dumps({"error": message}, indent=2))
    else:
        print(f"comfy-kitchen quantize: {_printable(message)}", file=sys.stderr)
    return status
