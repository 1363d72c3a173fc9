"""Finds a model's repeated blocks, and runs each call of one by a program whose guard holds, or else as before."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from comfy_kitchen.adapters.carrying import is_linear
from comfy_kitchen.fusion.capture import OVERLAP, SIDE_EFFECTS, Capture, capture, collecting_cycles
from comfy_kitchen.fusion.cuda_graphs import NOT_OFTEN_ENOUGH, Graphs
from comfy_kitchen.fusion.graph_pools import Pools
from comfy_kitchen.fusion.guard import Call, Vocabulary
from comfy_kitchen.fusion.host import Options
from comfy_kitchen.fusion.recorder import current
from comfy_kitchen.fusion.state import Description, Forward
from comfy_kitchen.runtime import self_check, torch_compat
from comfy_kitchen.runtime.registry import registry

# Two prompts at two sizes, as a workflow with an upscaling pass has, in each block.
MAX_CAPTURES = 4
# A block whose captures never serve a second call is captured ever more rarely, from so many on.
_PATIENCE = 6
_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def _count_linears(module: nn.Module) -> int:
    return sum(map(is_linear, module.modules()))


def find_blocks(module: nn.Module, prefix: str = "", is_nested: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Members of a list, or siblings of one class, with linear layers. Those in one serve if it is not fused."""
    siblings = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        is_repeated = isinstance(module, _LISTS) or (siblings[type(child)] > 1 and not is_nested)
        # Siblings with two layers are embedders, and a list within a block holds its single layers.
        least = 3 if not isinstance(module, _LISTS) else 2 if is_nested else 1
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_block = is_repeated and not is_list and _count_linears(child) >= least and any(child.children())
        if is_block:
            yield prefix + name, child
        yield from find_blocks(child, f"{prefix}{name}.", is_nested or is_block)


def find_embedders(model: nn.Module) -> Iterator[str]:
    """Such as the maker of RoPE's table: dozens of tiny kernels, at a time when the GPU has nothing else to do."""
    for name, child in model.named_children():
        if not (type(child).__module__.startswith("torch.") or any(child.children()) or _has_parameters(child)):
            yield name


def _has_parameters(module: nn.Module) -> bool:
    """A layer that ComfyUI has yet to load has none, but has their names."""
    return hasattr(module, "weight") or next(module.parameters(), None) is not None


@dataclass(eq=False)
class Entry:
    capture: Capture
    # The choice of backends that it was made under.
    choices: object
    override: str | None
    graphs: Graphs | None = None  # from its second call on

    def state_for(self, block: nn.Module, call: Call) -> Description | None:
        if (
            self.capture.guard is None
            or self.choices is not registry.choices
            or self.override != registry.thread.override
        ):
            return None
        return self.capture.guard.check(block, call)


@dataclass(eq=False)
class Kind:
    """What the blocks of one class share. An entry lives for as long as one of them has it among its latest."""

    pools: Pools
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    entries: weakref.WeakSet[Entry] = field(default_factory=weakref.WeakSet)
    # Why it is captured no more.
    given_up: str | None = None


def _why_not_now() -> str | None:
    """What a program would go around."""
    if torch_compat.TorchDispatchMode is object:
        return "this torch has no dispatch modes"
    if (
        torch_compat.has_dispatch_mode()
        or torch_compat.has_func_transform()
        or torch_compat.is_jit_tracing()
        or torch_compat.in_dual_level()
    ):
        return "a tracer or a transform is active"
    if torch_compat.is_autocast_enabled():
        return "autocast is on"
    return "there is a hook on all modules" if torch_compat.has_global_forward_hooks() else None


class BlockForward(Forward):
    """Stands in for the `forward` of one block."""

    NOT_CALLED = "it has not been called"

    def __init__(self, block: nn.Module, kind: Kind, options: Options) -> None:
        self._block, self._kind, self._options = weakref.ref(block), kind, options
        self.entries: list[Entry] = []  # the latest first
        self.reason: str | None = self.NOT_CALLED  # why the last call ran as before
        self.no_cuda_graph: str | None = NOT_OFTEN_ENOUGH
        self._misses, self._is_closed = 0, False

    def close(self) -> None:
        self.entries, self._is_closed = [], True

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets the block's own `forward`, bound to the copy."""
        return getattr, (self._block(), "forward")

    def _original(self) -> Callable[..., Any]:
        block = self._block()
        method: Callable[..., Any] = type(block).forward.__get__(block)  # type: ignore[union-attr]
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A block within one that is being captured becomes part of its program.
        if torch.compiler.is_compiling() or current.recorder is not None or self._is_closed:
            return self._original()(*args, **kwargs)
        return self._run((args, kwargs))

    def _run(self, call: Call) -> Any:
        block, host, earlier = self._block(), self._options.host, self.entries
        assert block is not None
        self.reason = _why_not_now()
        found = None if self.reason else self._find(block, call)
        if not self.reason and torch.is_grad_enabled():
            tensors = found[1].tensors if found else _tensors_of(block, call)
            self.reason = "it needs gradients" if any(tensor.requires_grad for tensor in tensors) else None
        if self.reason:
            return self._original()(*call[0], **call[1])
        if found is None:
            return self._capture(block, call)
        entry, state = found
        self._misses, self.reason = 0, entry.capture.reason
        program = entry.capture.program
        if program is not None and program.meets_overlap(state.tensors):
            self.reason = OVERLAP
        if self.reason or program is None:
            return self._original()(*call[0], **call[1])
        if host.before_block:
            host.before_block()
        entry.graphs = entry.graphs or Graphs(program, state, self._kind.pools, self._options.cuda_graphs)
        made, self.no_cuda_graph = entry.graphs.run(state, is_repeat=entry in earlier)
        return program.finish(state.tensors, made)

    def _find(self, block: nn.Module, call: Call) -> tuple[Entry, Description] | None:
        def candidates() -> Iterator[Entry]:
            yield from self.entries
            yield from (entry for entry in list(self._kind.entries) if entry not in self.entries)

        for entry in candidates():
            if (state := entry.state_for(block, call)) is not None:
                self._remember(entry)
                return entry, state
        return None

    def _remember(self, entry: Entry) -> None:
        if not self.entries or self.entries[0] is not entry:
            self.entries = [entry, *(other for other in self.entries if other is not entry)][:MAX_CAPTURES]

    def _capture(self, block: nn.Module, call: Call) -> Any:
        options, self._misses = self._options, self._misses + 1
        if self._kind.given_up:
            self.reason = self._kind.given_up
        elif self._misses > _PATIENCE and self._misses.bit_count() > 1:
            self.reason = "its arguments or its state differ in each call"
        elif sys.getprofile() is not None or self_check.is_suspended():
            self.reason = "a profiler or a CUDA graph's capture was running"
        if self.reason:
            return self._original()(*call[0], **call[1])
        with collecting_cycles():
            result, made = capture(block, self._original(), call, self._kind.vocabulary, options)
        self.reason, self.no_cuda_graph = made.reason, NOT_OFTEN_ENOUGH
        # A side effect may be a first call's alone. But the blocks within wait for as long as this one is tried.
        if made.is_mismatch or (made.reason == SIDE_EFFECTS and any(find_blocks(block, is_nested=True))):
            self._kind.given_up = made.reason
        if made.guard is not None:
            entry = Entry(made, registry.choices, registry.thread.override)
            self._kind.entries.add(entry)
            self._remember(entry)
        return result


def _tensors_of(block: nn.Module, call: Call) -> list[torch.Tensor]:
    """Before a capture has shown which others it reads."""
    return [*block.parameters(), *(leaf for leaf in torch_compat.tree_leaves(call) if isinstance(leaf, torch.Tensor))]
