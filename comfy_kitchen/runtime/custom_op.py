"""An op as `torch.ops.comfy_kitchen` has it: for tracing, tensor subclasses and gradients.

This uses torch.library's low-level calls, since `torch.library.custom_op` loads torch._dynamo.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from comfy_kitchen.runtime.dtypes import CODE_TO_DTYPE, DTYPE_TO_CODE

NAMESPACE = "comfy_kitchen"
# A parameter of this name carries a dtype of the public function, unless that takes the code itself.
# Where that may be None, None means bfloat16.
DTYPE_CODE = "output_dtype_code"
_CODES = DTYPE_TO_CODE | {None: DTYPE_TO_CODE[torch.bfloat16]}

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class CustomOp:
    """`schema` lists the public function's parameters in order; `str? backend=None` is appended here."""

    def __init__(self, schema: str, names: Sequence[str] = ()) -> None:
        head, _, returns = schema.rpartition(") -> ")
        self._schema = f"{head}, str? backend=None) -> {returns}"
        parsed = torch._C.parse_schema(self._schema)
        arguments = parsed.arguments[:-1]
        self.name = parsed.name
        self._coded = tuple(i for i, item in enumerate(arguments) if item.name == DTYPE_CODE and item.name not in names)
        self.types = ["dtype" if i in self._coded else str(item.type) for i, item in enumerate(arguments)]
        self.written = tuple(i for i, item in enumerate(arguments) if item.alias_info and item.alias_info.is_write)
        self._defaults = tuple(item.default_value for item in parsed.arguments)
        self.overload: Callable[..., Any] | None = None

    def can_take(self, arguments: Sequence[Any]) -> bool:
        return self.overload is not None and all(arguments[i] in _CODES for i in self._coded)

    def __call__(self, backend: str | None, arguments: Sequence[Any]) -> Any:
        assert self.overload is not None
        coded = [_CODES[value] if i in self._coded else value for i, value in enumerate(arguments)]
        return self.overload(*coded, backend)

    def register(self, run: Callable[..., Any], fake: Callable[..., Any], formula: Callable[..., Any] | None) -> None:
        """`run` takes the backend and then the arguments; the other two take the arguments."""

        def kernel(*given: Any) -> Any:
            *arguments, backend = self._decode(given)
            result = run(backend, *arguments)
            return None if self.written else result

        def fake_kernel(*given: Any) -> Any:
            return None if self.written else fake(*self._decode(given)[:-1])

        qualified = f"{NAMESPACE}::{self.name}"
        _library.define(self._schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(self.name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, fake_kernel, lib=_library)
        if not self.written:
            save, backward = self._gradient(formula) if formula else self._no_gradient()
            torch.library.register_autograd(qualified, backward, setup_context=save, lib=_library)
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default

    def _decode(self, given: Sequence[Any]) -> list[Any]:
        # The dispatcher drops trailing arguments that equal their defaults.
        arguments: list[Any] = [*given, *self._defaults[len(given) :]]
        for i in self._coded:
            code = int(arguments[i])
            if code not in CODE_TO_DTYPE:
                raise ValueError(f"{DTYPE_CODE}: must be a value of {DTYPE_TO_CODE}, not {code}")
            arguments[i] = CODE_TO_DTYPE[code]
        return arguments

    @staticmethod
    def _no_gradient() -> tuple[Callable[..., None], Callable[..., Any]]:
        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.mark_non_differentiable(*(tensor for tensor in _as_tuple(output) if tensor is not None))

        return save, lambda ctx, *gradients: (None,) * len(ctx.needs_input_grad)

    def _gradient(self, formula: Callable[..., Any]) -> tuple[Callable[..., None], Callable[..., Any]]:
        """Differentiates the PyTorch formula, recomputed from the inputs, so that forward keeps no intermediates."""

        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            arguments = self._decode(inputs)[:-1]
            ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in arguments))
            ctx.others = [None if isinstance(value, torch.Tensor) else value for value in arguments]

        def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
            differentiate_again = torch.is_grad_enabled()
            with torch.enable_grad():
                # Fresh views keep the gradients apart when one tensor is passed twice.
                arguments = [
                    other if tensor is None else tensor.view_as(tensor)
                    for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
                ]
                pairs = zip(_as_tuple(formula(*arguments)), gradients, strict=True)
                outputs, seeds = zip(*((output, seed) for output, seed in pairs if output.requires_grad), strict=True)
                sources = [arguments[i] for i in wanted]
                found = torch.autograd.grad(
                    outputs, sources, seeds, create_graph=differentiate_again, allow_unused=True
                )
            by_position = dict(zip(wanted, found, strict=True))
            return tuple(by_position.get(i) for i in range(len(ctx.needs_input_grad)))

        return save, backward
