"""The `comfy-kitchen` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from comfy_kitchen._version import __version__
from comfy_kitchen.cli import audit, bench, check, demo, doctor, install_comfyui, quantize, tune

COMMANDS = {
    "doctor": doctor,
    "check": check,
    "demo": demo,
    "bench": bench,
    "tune": tune,
    "quantize": quantize,
    "install-comfyui": install_comfyui,
    "audit": audit,
}


def _run(argv: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a code page, which need not have the letters of a path.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="comfy-kitchen", description="Fused and quantized GPU kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    return int(COMMANDS[arguments.command].run(arguments))


def _flush() -> None:
    """What a stream cannot take is dropped, or Python would fail on it again as it exits."""
    for stream in filter(None, (sys.stderr, sys.stdout)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            _flush()
            raise


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            _flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141  # as if by SIGPIPE
    except OSError as error:
        with suppress(OSError):
            print(f"comfy-kitchen: {error}", file=sys.stderr)
        return 1
