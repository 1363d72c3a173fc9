"""Check that a wheel or a native module is fit to ship."""

import argparse
import json
import sys
from pathlib import Path

from comfy_kitchen.audit import UnreadableError, audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="WHEEL|LIBRARY", help="a wheel, or a module such as _C.abi3.so")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--partial", action="store_true", help="accept a build for other GPUs than the manifest lists")
    parser.add_argument("--variant", help="cu12, cu13 or rocm, for a library without a build.json beside it")
    parser.add_argument("--platform", metavar="TAG", help="also hold it to a tag such as manylinux_2_28_x86_64")


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 if the file passes, 1 if it breaks a rule, and 2 if it cannot be read."""
    path = arguments.path.expanduser()
    try:
        report = audit(path, variant=arguments.variant, platform=arguments.platform, partial=arguments.partial)
    except UnreadableError as error:
        if arguments.json:
            print(json.dumps({"passed": False, "path": str(path), "error": str(error)}, indent=2))
        else:
            print(f"comfy-kitchen audit: {error}", file=sys.stderr)
        return 2
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    return 0 if report.passed else 1
