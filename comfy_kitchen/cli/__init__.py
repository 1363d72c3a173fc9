"""The `comfy-kitchen` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from comfy_kitchen._version import __version__
from comfy_kitchen.cli import audit, bench, check, demo, doctor, quantize

COMMANDS = {
    "doctor": doctor,
    "check": check,
    "demo": demo,
    "bench": bench,
    "quantize": quantize,
    "audit": audit,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="comfy-kitchen", description="Fused and quantized GPU kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(COMMANDS[arguments.command].run(arguments))
    except KeyboardInterrupt:
        return 130
