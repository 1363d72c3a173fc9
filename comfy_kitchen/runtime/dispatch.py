"""The way of a call from an op's public function to the backend that serves it."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch.compiler import is_compiling
from typing_extensions import TypeVarTuple, Unpack

from comfy_kitchen.constraints import validate_function_call
from comfy_kitchen.exceptions import NoCapableBackendError
from comfy_kitchen.runtime import rules, self_check
from comfy_kitchen.runtime.custom_op import CustomOp
from comfy_kitchen.runtime.derivatives import needs_derivative
from comfy_kitchen.runtime.implementation import EAGER, GaveUp, Implementation
from comfy_kitchen.runtime.overlap import require_distinct, require_separate_targets, takes_rows_directly
from comfy_kitchen.runtime.registry import logger, registry
from comfy_kitchen.runtime.torch_compat import (
    has_dispatch_mode,
    has_func_transform,
    in_dual_level,
    is_autocast_enabled,
    is_jit_tracing,
    without_autocast,
)

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Choices depend on shapes, so a process that sees ever new ones has to forget.
MAX_CHOICES = 4096

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_PLAIN_TYPES = frozenset({float, int, bool, str, torch.dtype})  # isinstance(..., Tensor) is slow to say no


class Dispatcher(Generic[Result, Unpack[Arguments]]):
    """The half of `Op` that runs on every call. The other half, the declaration, sets these attributes."""

    name: str
    names: tuple[str, ...]
    signature: inspect.Signature
    written: tuple[int, ...]
    implementations: dict[str, Implementation]
    _custom: CustomOp
    _fake: Callable[..., Any] | None
    _result: Callable[..., tuple[Sequence[int], torch.dtype]] | None
    _overlapping_target: str | None

    def __call__(self, backend: str | Implementation | None, *arguments: Unpack[Arguments]) -> Result:
        """An eager call on plain tensors skips the custom-op boundary, which costs more than many kernels."""
        if is_compiling() or has_dispatch_mode() or has_func_transform() or is_jit_tracing():
            return self._run_through_torch(backend, arguments)
        key = self._key(backend, arguments)
        if key is None:
            return self._run_through_torch(backend, arguments)
        if self.written or is_autocast_enabled():
            return self._run(backend, arguments, key)
        result: Result = self._chosen(backend, arguments, key).run(*arguments)
        return result

    def into(
        self, out: torch.Tensor | None, backend: str | Implementation | None, *arguments: Unpack[Arguments]
    ) -> Result:
        """Where the kernels cannot write to `out` directly, the result is computed apart and copied."""
        if out is None:
            return self.__call__(backend, *arguments)
        if not isinstance(out, _Tensor):
            raise TypeError(f"out: must be a tensor or None, not {type(out).__name__}")
        traced = is_compiling() or has_dispatch_mode() or has_func_transform() or is_jit_tracing()
        key = None if traced or self._key(None, (out,)) is None else self._key(backend, arguments)
        if key is None:
            result = cast(torch.Tensor, self._run_through_torch(backend, arguments))
            rules.require_out(out, result.shape, result.dtype, result.device)
            return cast(Result, out.copy_(result))
        chosen = self._chosen(backend, arguments, key)
        assert self._result is not None
        rules.require_out(out, *self._result(*arguments), arguments[0].device)  # type: ignore[misc]
        with without_autocast():
            if not chosen.takes_out or not takes_rows_directly(out, self.names, arguments):
                return cast(Result, out.copy_(chosen.run(*arguments)))
            chosen.run(*arguments, out=out)
        torch.autograd.graph.increment_version(out)
        return cast(Result, out)

    def resolve(self, *arguments: Unpack[Arguments]) -> Implementation:
        """What serves these plain tensors and all like them, while `registry.choices` is the same object.

        For a caller that repeats a call and has seen to gradients, autocast and overlap itself.
        """
        return self._chosen(None, arguments, self._key(None, arguments))

    def _run_through_torch(self, backend: str | Implementation | None, arguments: tuple[Any, ...]) -> Result:
        if self.written:
            self._refuse_gradients(arguments)
        if not self._custom.can_take(arguments):
            if self._custom.overload is None and needs_derivative(*arguments):
                raise NotImplementedError(f"{self.name} could not be registered with torch, so it has no derivatives")
            with torch.no_grad():
                return self._run(backend, arguments, None)
        result = self._custom(backend.backend if isinstance(backend, Implementation) else backend, arguments)
        return cast(Result, self._targets(arguments) if self.written else result)

    def _run_below_torch(self, backend: str | None, *arguments: Any) -> Result:
        if self.written:
            self._refuse_gradients(arguments)
        return self._run(backend, arguments, self._key(backend, arguments))

    def _key(self, backend: str | Implementation | None, arguments: tuple[Any, ...]) -> Hashable | None:
        """All that the choice of a backend depends on, or None if a tensor needs torch's dispatcher."""
        if in_dual_level():
            return None
        parts: list[object] = [self, backend, registry.thread.override]
        for value in arguments:
            if value is None:
                parts.append(None)
            elif (kind := type(value)) is _Tensor or kind is _Parameter:
                if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                    return None
                parts += value.dtype, value.device, value.shape
            elif kind in _PLAIN_TYPES or not isinstance(value, _Tensor):
                parts += kind, value
            else:
                return None
        return tuple(parts)

    def _chosen(
        self, backend: str | Implementation | None, arguments: tuple[Any, ...], key: Hashable | None
    ) -> Implementation:
        choices = registry.choices
        try:
            chosen = choices.get(key)
        except TypeError:  # an unhashable argument
            chosen = key = None
        if chosen is None:
            chosen, lasting = self._choose(backend, dict(zip(self.names, arguments, strict=True)))
            if self._fake and not self.written and chosen is self.implementations[EAGER] and arguments[0].is_meta:
                chosen = replace(chosen, run=self._fake)
            if backend is None and hasattr(chosen.run, "may_give_up"):
                chosen = replace(chosen, run=partial(self._run_or_pass_on, chosen))
            if lasting and key is not None and not self_check.is_suspended():
                if len(choices) >= MAX_CHOICES:
                    choices.clear()
                if chosen.specialize:
                    chosen = replace(chosen, run=chosen.specialize(*arguments))
                choices[key] = chosen
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Backend %s serves %s", chosen.backend, self.name)
        return chosen

    def _run_or_pass_on(self, chosen: Implementation, *arguments: Any, **out: Any) -> Any:
        try:
            return chosen.run(*arguments, **out)
        except GaveUp:
            following = self.resolve(*arguments)
            if following.backend == chosen.backend:  # in a self-check, which must see the failure
                raise
        if out and not following.takes_out:
            return out["out"].copy_(following.run(*arguments))
        return following.run(*arguments, **out)

    def _run(self, backend: str | Implementation | None, arguments: tuple[Any, ...], key: Hashable | None) -> Result:
        chosen = self._chosen(backend, arguments, key)
        if self._overlapping_target:
            require_distinct(self._overlapping_target, arguments[self.written[0]])
        elif self.written:
            require_separate_targets(self.names, arguments, self.written)
        with without_autocast():
            result: Result = chosen.run(*arguments)
        if self.written:
            result = self._targets(arguments)
            # Autograd must notice if a tensor that it saved was overwritten.
            torch.autograd.graph.increment_version([arguments[i] for i in self.written if arguments[i] is not None])
        return result

    def _choose(self, backend: str | Implementation | None, kwargs: dict[str, Any]) -> tuple[Implementation, bool]:
        """Also says whether the choice may be cached: rules given to `registry.register` may look at anything."""
        if isinstance(backend, Implementation):
            # A public function may have handed it on from another of its ops.
            backend = self.implementations[backend.backend]
            assert backend.constraints is not None
            answer = validate_function_call(backend.constraints, kwargs)
            if not answer.success:
                raise NoCapableBackendError(self.name, {backend.backend: str(answer)})
            return backend, True
        name = registry.get_capable_backend(self.name, kwargs, backend)
        function = registry.function_of(name, self.name)
        chosen = self.implementations.get(name)
        if chosen is None or getattr(function, "implementation", None) is not chosen:
            chosen = Implementation(name, lambda *arguments: function(**self._by_name(arguments)))
        assert chosen is not None
        return chosen, registry.offered_only_by(self.name, [item.constraints for item in self.implementations.values()])

    def _by_name(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """A function written for upstream's signature lacks our keywords, so it gets only those that are set."""
        given = dict(zip(self.names, arguments, strict=True))
        ours = [item for item in self.signature.parameters.values() if item.kind is item.KEYWORD_ONLY]
        unset = {item.name for item in ours if given.get(item.name) is item.default}
        return {name: value for name, value in given.items() if name not in unset}

    def _targets(self, arguments: tuple[Any, ...]) -> Any:
        targets = tuple(arguments[i] for i in self.written)
        return targets if len(targets) > 1 else targets[0]

    def _refuse_gradients(self, arguments: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            for name, value in zip(self.names, arguments):  # noqa: B905 (torch 2.5 cannot trace `strict`)
                if isinstance(value, _Tensor) and value.requires_grad:
                    raise RuntimeError(
                        f"{name}: requires grad, but {self.name} works in place and has no gradient. "
                        "Use the out-of-place form, or torch.no_grad()."
                    )
