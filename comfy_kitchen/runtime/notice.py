"""Warnings that cannot stop the program."""

import logging
import warnings


def warn(message: str) -> None:
    try:
        warnings.warn(f"comfy_kitchen: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # under `-W error`, which must not turn a lost fast path into a failed import
        logging.getLogger("comfy_kitchen").warning(message)
