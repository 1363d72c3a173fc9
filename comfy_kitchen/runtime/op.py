"""The declaration of an op, and of its implementation on each backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, cast

import torch
from typing_extensions import Unpack

from comfy_kitchen.constraints import CallRule, FunctionConstraints, ParamConstraint
from comfy_kitchen.exceptions import BackendNotFoundError
from comfy_kitchen.runtime import devices as device_facts
from comfy_kitchen.runtime import rules as op_rules
from comfy_kitchen.runtime import self_check
from comfy_kitchen.runtime.custom_op import CustomOp
from comfy_kitchen.runtime.derivatives import Derivatives
from comfy_kitchen.runtime.dispatch import Arguments, Dispatcher, Result
from comfy_kitchen.runtime.implementation import EAGER, DeviceRule, Implementation, LazyFunction, Specialize
from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.registry import registry
from comfy_kitchen.runtime.selector import selection

if TYPE_CHECKING:
    from comfy_kitchen.runtime.kernels import Kernels

OPS: dict[str, AnyOp[Any]] = {}

_CONTROLS = ("backend", "out")


class Op(Dispatcher[Result, Unpack[Arguments]]):
    """One op: its schema, fake, gradient and backends. The public function forwards to it.

    All callables take the public function's arguments by position, without `backend` and `out`. Its type is
    `Op[Result, *their types]`, which mypy infers from those callables and holds the public function's call against.

    function: the public function, which gives the name, the parameter names and their defaults.
    family: the kernels that pass or fail their self-check together. `checks.cases` has the cases of each.
    schema: for `torch.ops.comfy_kitchen`. An op that works in place marks its targets there, and returns them.
    params, check: what every backend demands. `check` raises `rules.Refusal`, and sees only dtypes, devices, shapes
        and plain values, because its verdict is cached by those.
    eager: the PyTorch version.
    native: takes the extension module first, allocates the results and calls a binding.
    native_rules: what the kernels demand besides, under the same condition as `check`.
    fake: allocates the results. It also serves meta tensors.
    formula: the op as differentiable PyTorch. Without one, or in place, an argument with a tangent is refused.
    constants: parameters that `formula` leaves out. They get no gradient, and must have no tangent.
    refuses_backward: for an op without a formula that a model may be trained through. Otherwise its results are
        constants to reverse mode, as a quantizer's are.
    any_device: parameters that the implementations move to the first tensor's device themselves.
    prepare: maps the arguments to the forms that the schema has, where the public function takes more and does so too.
    names: those of the schema, where its arguments or results are not the public function's. `prepare` gives them.
    overlapping_target: the caller's name for the one target, if it may share memory with other arguments.
    result: the shape and dtype of the one result, for an op whose public function takes `out`. `eager` and `native`
        then take that keyword too: rows that are packed and evenly spaced, and overlap nothing unless they are exactly
        the argument `residual`. Such an op needs no `fake`.
    specialize: in place of `native`, for an op whose decisions cost host time. It takes what `native` would, under the
        same condition as `check`, and returns the function of the arguments that serves while that verdict is cached.
    handover: for an op whose `native` passes over its main kernel for some calls. It gives `explain` that kernel, the
        reason and whether torch serves the call; or None.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        *,
        family: str,
        schema: str,
        params: Mapping[str, ParamConstraint],
        eager: Callable[[Unpack[Arguments]], Any],
        fake: Callable[..., Any] | None = None,
        check: Callable[[Unpack[Arguments]], None] | None = None,
        native: Callable[[Kernels, Unpack[Arguments]], Any] | None = None,
        native_rules: Sequence[CallRule] = (),
        formula: Callable[[Unpack[Arguments]], Any] | None = None,
        constants: Sequence[str] = (),
        refuses_backward: bool = False,
        any_device: Sequence[str] = (),
        prepare: Callable[..., tuple[Any, ...]] | None = None,
        names: Sequence[str] = (),
        overlapping_target: str | None = None,
        result: Callable[[Unpack[Arguments]], tuple[Sequence[int], torch.dtype]] | None = None,
        specialize: Specialize | None = None,
        handover: Callable[[Unpack[Arguments]], tuple[str, str, bool] | None] | None = None,
    ) -> None:
        self.name = function.__name__
        self.function = function
        self.family = family
        self._specialize = specialize
        self.handover = handover
        if native and specialize:
            raise TypeError("specialize: takes the place of `native`, so give only one")
        self.native: Callable[..., Any] | None = partial(_specialize_and_run, specialize) if specialize else native
        self.native_rules = (*native_rules, op_rules.native_rank_rule)
        whole = inspect.signature(function)
        own = [p for p in whole.parameters.values() if p.name in names or p.name not in _CONTROLS]
        self.signature = whole.replace(parameters=own)
        self._result = result
        self._fake = fake
        self.names = tuple(names or self.signature.parameters)
        self._is_wrapped = bool(names)
        self._prepare = prepare
        self._custom = CustomOp(schema, self.names)
        self.written = self._custom.written
        self._overlapping_target = overlapping_target
        self._any_device = any_device

        defaults = {p.name: p.default for p in self.signature.parameters.values() if p.default is not p.empty}
        types = dict(zip(self.names, self._custom.types, strict=True))
        types |= {name: "dtype?" for name in defaults if types.get(name) == "dtype" and defaults[name] is None}
        self._tensors = [name for name, kind in types.items() if "Tensor" in kind]
        shared = (
            op_rules.type_rule(types),
            op_rules.one_device_rule(any_device),
            *([op_rules.rule_from_check(check, defaults, self.names)] if check else []),
            *([op_rules.has_values_rule] if any_device else []),
        )
        self._constraints = FunctionConstraints(dict(params), frozenset({"*"}), call_rules=shared)
        self.implementations = {}
        self.implement(EAGER, eager, "*", takes_out=True)
        if self.native and selection.backend:
            self.implement_natively(selection.backend, cast("Kernels", selection.module))

        derivatives = Derivatives(self.name, self.names, None if self.written else formula, constants, refuses_backward)
        try:
            self._custom.register(self._run_below_torch, fake or self._new_result, derivatives)
        except Exception as error:  # one op that this torch refuses must not take down the import
            lost = "it cannot be traced" if self._custom.overload else "it has no gradient and cannot be traced"
            warn(f"{self.name} could not be registered with torch, so {lost}: {error}")
        OPS[self.name] = self

    def implement(
        self,
        backend: str,
        run: Callable[..., Any] | str,
        devices: Collection[str] | str,
        rules: Sequence[CallRule] = (),
        *,
        takes_out: bool = False,
        specialize: Specialize | None = None,
        unsupported_reason: DeviceRule | None = None,
    ) -> None:
        """Adds a backend for this op, or replaces it. Its calls are checked, cached and self-checked as ours are.

        Args:
            backend: Its name. One that is not in the priority list is reached only by name: see `registry.rank`.
            run: Takes the arguments that `names` lists, by position, and returns what the eager version does.
                As "package.module:function", it is imported for the first call that the backend accepts.
            devices: The device types that it takes, such as `{"xpu"}`, or `"*"` for all.
            rules: What it demands beyond the op's own checks. Verdicts are cached, so a rule may look only at
                dtypes, devices, shapes and plain values.
            takes_out: Whether `run` takes the keyword `out`, for an op that has it. Otherwise its result is copied.
            specialize: Takes the arguments, under the same condition as `rules`, and returns a function that serves
                in place of `run` while the verdict is cached. `run` must do the same, since the self-check calls it.
            unsupported_reason: Takes a device, and says why the backend cannot run on it, or returns None.
        """
        kinds = frozenset(devices if isinstance(devices, Collection) and not isinstance(devices, str) else [devices])
        self._require_declaration(backend, run, kinds, rules)
        device_rules = [unsupported_reason] if unsupported_reason else []
        if isinstance(run, str):
            run = LazyFunction(backend, run)
            device_rules.append(run.unsupported_reason)
        if backend != EAGER:
            self_check.forget(backend, self.family)
            device_rules.append(partial(self_check.unsupported_reason, backend, self.family))

        def first_reason(device: torch.device) -> str | None:
            return next(filter(None, (rule(device) for rule in device_rules)), None)

        constraints = self._constraints
        if backend != EAGER:
            own_rules = *rules, op_rules.device_rule(kinds, first_reason)
            constraints = op_rules.narrowed(constraints, self._tensors, self._any_device, kinds, own_rules)
        self.implementations[backend] = Implementation(backend, run, constraints, takes_out, specialize, first_reason)
        registry.declare(backend, self.name, self.backend_function(backend), constraints)

    def _require_declaration(self, backend: object, run: object, kinds: frozenset[object], rules: object) -> None:
        if not isinstance(backend, str) or not backend:
            raise TypeError(f"backend: must be a name, not {backend!r}")
        if backend == EAGER and EAGER in self.implementations:
            raise ValueError("backend: 'eager' cannot be replaced, since the others are checked against it")
        if not (callable(run) or (isinstance(run, str) and ":" in run)):
            raise TypeError(f"run: must be a function or 'package.module:function', not {run!r}")
        if not kinds or not all(isinstance(kind, str) and (kind == "*" or kind.isidentifier()) for kind in kinds):
            raise TypeError(f"devices: must be device types such as 'cuda', without an index, not {set(kinds)}")
        if not (isinstance(rules, Sequence) and all(map(callable, rules))):
            raise TypeError(f"rules: must be a list of functions, not {rules!r}")

    def implement_natively(self, backend: str, kernels: Kernels) -> None:
        """The op's `native` path on an extension module."""
        assert self.native is not None
        self.implement(
            backend,
            partial(self.native, kernels),
            "cuda",
            self.native_rules,
            takes_out=True,
            specialize=partial(self._specialize, kernels) if self._specialize else None,
            unsupported_reason=lambda device: device_facts.unsupported_reason(device.index),
        )

    def bind(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = tuple(bound.arguments.values())
        return self._prepare(*arguments) if self._prepare else arguments

    def backend_function(self, backend: str) -> Callable[..., Result]:
        """The op on one backend, whatever the registry prefers or has disabled."""
        implementation = self.implementations.get(backend)

        @wraps(self.function)
        def call(*args: Any, **kwargs: Any) -> Result:
            out = kwargs.pop("out", None) if self._result else None
            if implementation is None:
                raise BackendNotFoundError(backend, registry.list_backends()[backend]["unavailable_reason"])
            if self._is_wrapped:
                return self.function(*args, **kwargs, backend=implementation)
            complete = len(args) == len(self.names) and not kwargs and not self._prepare
            return self.into(out, implementation, *(args if complete else self.bind(*args, **kwargs)))

        call.__signature__ = self.signature  # type: ignore[attr-defined]
        call.implementation = implementation  # type: ignore[attr-defined]
        return call

    def _new_result(self, *arguments: Any) -> torch.Tensor:
        assert self._result is not None
        shape, dtype = self._result(*arguments)
        return cast(torch.Tensor, arguments[0].new_empty(shape, dtype=dtype))


# For a declaration whose parameters vary, or whose callables all take `*arguments`: mypy checks only its result.
AnyOp = Op[Result, Unpack[tuple[Any, ...]]]


def _specialize_and_run(specialize: Specialize, kernels: Kernels, *arguments: Any, **out: Any) -> Any:
    """Whoever calls `Op.native`, such as the self-check and `explain`, takes the path that a cached call takes."""
    return specialize(kernels, *arguments)(*arguments, **out)
