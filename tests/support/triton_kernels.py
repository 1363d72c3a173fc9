"""Triton's kernels without a GPU: run by its interpreter, and compiled for cards that are not there.

TRITON_INTERPRET would have to be set before Triton is imported, and would then hold for every test of the process. So
the kernels stay compilable, and `interpreted` sends their launches to the interpreter for a while.
"""

import contextlib
import functools
import types
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

# Each with the bytes of shared memory that a block may have.
CARDS = {
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 * 1024),
    "gfx1201": (GPUTarget("hip", "gfx1201", 32), 64 * 1024),
}
_FLOATS = {
    tl.float64: torch.float64,
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


class Launch(NamedTuple):
    kernel: JITFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@functools.cache
def _interpreter_of(function):
    return interpreter.InterpretedFunction(function)


def _convert(builder, source, dtype, rounding=None):
    """The interpreter truncates to bfloat16, where a GPU rounds to the nearest."""
    values = torch.from_numpy(np.array(source.data).reshape(-1).view(np.uint8)).view(_FLOATS[source.dtype.scalar])
    converted = values.to(_FLOATS[dtype.scalar]).view(torch.uint8).numpy().view(interpreter._get_np_dtype(dtype))
    return interpreter.TensorHandle(converted.reshape(source.data.shape), dtype.scalar)


def _fma(builder, x, y, z):
    """The interpreter rounds the product."""
    return interpreter.TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _interpret(kernel, *args, **kwargs):
    # Once for the launch. The interpreter would patch the language for each call of a function, and not restore it.
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"core": tl.core}))
    try:
        with np.errstate(all="ignore"):
            return _interpreter_of(kernel.fn).run(*args, **kwargs)
    finally:
        scope.restore()


def _call(function, *args, **kwargs):
    return _interpreter_of(function.fn).rewrite()(*args, **kwargs)


def _as_method(function, tensor, owner=None):
    return function if tensor is None else functools.partial(function, tensor)


@contextlib.contextmanager
def interpreted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", _interpret)
        patch.setattr(JITFunction, "__call__", _call)
        patch.setattr(JITFunction, "__get__", _as_method, raising=False)
        patch.setattr(interpreter.InterpreterBuilder, "create_fma", _fma)
        for name in ("create_fp_trunc", "create_fp_ext", "create_fp_to_fp"):
            patch.setattr(interpreter.InterpreterBuilder, name, _convert)
        yield


@contextlib.contextmanager
def recorded(run=True):
    """Gives the list of the launches made inside. With `run=False` they do nothing, so shapes may be large."""
    launches, launch = [], JITFunction.run

    def record(kernel, *args, grid, warmup, **kwargs):
        launches.append(Launch(kernel, args, kwargs))
        return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs) if run else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", record)
        yield launches


def compile_for(card, launch):
    """Specialized as the launch would be on that card. The result has `asm` and `metadata`."""
    target, shared_memory = CARDS[card]
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, launch.kwargs, *bind(*launch.args, **launch.kwargs)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(JITFunction, "__get__", raising=False)
        compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
    assert compiled.metadata.shared <= shared_memory, f"{kernel.__name__} needs too much shared memory for {card}"
    return compiled


@contextlib.contextmanager
def compiled_for(*cards, run=False):
    """Compiles each kernel launched inside, for these of `CARDS` or for all, and by default does not run it."""
    with recorded(run) as launches:
        yield launches
    assert launches, "no Triton kernel was launched"
    for launch in launches:
        for card in cards or CARDS:
            compile_for(card, launch)
