"""A minimum cut. On the host, SciPy's maximum flow takes integers only, so floats are used up 29 bits at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.geometry.arguments import float32, indices, require_range, scipy_module
from comfy_kitchen.ops.geometry.push_relabel import source_side
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op

# An arc and its reverse together must fit an int32.
_BITS = 29
_NEGLIGIBLE = 1e-12


def min_cut(nbr: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor, *, backend: str | None = None) -> Tensor:
    """A minimum s-t cut. Without the kernels, it runs on the CPU and needs SciPy.

    Args:
        nbr: int32 or int64 (N, K): each node's neighbors, padded with -1.
        cap: float32 (N, K): those edges' capacities, the same at both ends. Capacities are from 0 to infinity.
        s_cap: float32 (N,): the capacities from the source.
        t_cap: float32 (N,): the capacities to the sink.

    Returns:
        bool (N,): the largest source side of a minimum cut.
    """
    return _CUT(backend, nbr, cap, s_cap, t_cap)


def _check(nbr: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor) -> None:
    require_shape("cap", cap, nbr.shape, ValueError)
    require_shape("s_cap", s_cap, nbr.shape[:1], ValueError)
    require_shape("t_cap", t_cap, nbr.shape[:1], ValueError)
    if len(nbr) * (2 * nbr.shape[1] + 2) >= 2**31:
        raise ValueError(f"nbr: shape {tuple(nbr.shape)} can give 2^31 or more arcs")


def _listed_arcs(nbr: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    """Checks the values. Gives the tails, heads and capacities in use, and the capacity that counts as none."""
    require_range("nbr", nbr, len(nbr), least=-1)
    tails, slots = (nbr >= 0).nonzero(as_tuple=True)
    used = cap.detach()[tails, slots]
    for name, values in (("cap", used), ("s_cap", s_cap), ("t_cap", t_cap)):
        if not (values >= 0).all():
            raise ValueError(f"{name}: must not be negative or NaN")
    largest = float(used.nan_to_num(posinf=0).max()) if len(used) else 0
    return tails, nbr[tails, slots].long(), used, _NEGLIGIBLE * largest


def _network(nbr: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor) -> tuple[Any, float]:
    """The nodes, then the source and the sink. Also gives the capacity that counts as none."""
    *listed, used, negligible = _listed_arcs(nbr, cap, s_cap, t_cap)
    count, (tails, heads) = len(nbr), (ends.cpu().numpy() for ends in listed)
    parts = [part.detach().cpu().double().numpy() for part in (used, s_cap, t_cap)]
    unbreakable = 1 + 2 * sum(part[np.isfinite(part)].sum() for part in parts)
    inner, supply, demand = (np.minimum(part, unbreakable) for part in parts)
    nodes, excess = np.arange(count), supply - demand
    ends = (
        np.concatenate([tails, np.where(excess > 0, count, nodes)]).astype(np.int32),
        np.concatenate([heads, np.where(excess > 0, nodes, count + 1)]).astype(np.int32),
    )
    arcs = np.concatenate([inner * (tails != heads), np.abs(excess)])
    network = scipy_module("sparse", "min_cut").csr_matrix((arcs, ends), shape=(count + 2, count + 2))
    return network, negligible


def _cut(nbr: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor) -> Tensor:
    residual, negligible = _network(nbr, cap, s_cap, t_cap)
    graphs, source, sink = scipy_module("sparse.csgraph", "min_cut"), len(nbr), len(nbr) + 1

    def reaching_sink(is_open: Any) -> NDArray[np.bool_]:
        reaches = np.zeros(sink + 1, bool)
        reaches[graphs.breadth_first_order(is_open.T, sink, return_predecessors=False)] = True
        return reaches

    most = residual.max()
    while (reaches := reaching_sink(residual > negligible))[source]:
        unit = math.ldexp(1, math.frexp(most)[1] - _BITS)
        whole = residual.copy()
        whole.data = np.minimum(np.floor(whole.data / unit), 2**_BITS)
        whole = whole.astype(np.int32)
        whole.eliminate_zeros()
        residual = residual - graphs.maximum_flow(whole, source, sink).flow * unit
        # What can still flow must cross any cut, also this one, whose arcs all hold less than a unit.
        beyond = reaching_sink(residual >= unit)
        most = most if beyond[source] else residual[~beyond][:, beyond].sum()
    return torch.from_numpy(~reaches[:source]).to(nbr.device)


def _native(kernels: Kernels, nbr: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor) -> Tensor:
    if len(nbr) == 0:
        return nbr.new_empty(0, dtype=torch.bool)
    tails, heads, used, negligible = _listed_arcs(nbr, cap, s_cap, t_cap)
    return source_side(kernels, tails, heads, used, s_cap.detach(), t_cap.detach(), negligible)


_CUT = Op(
    min_cut,
    family="geometry",
    schema="min_cut(Tensor nbr, Tensor cap, Tensor s_cap, Tensor t_cap) -> Tensor",
    params={"nbr": indices(2), "cap": float32(2), "s_cap": float32(1), "t_cap": float32(1)},
    check=_check,
    eager=_cut,
    native=_native,
    fake=lambda nbr, *_: nbr.new_empty(nbr.shape[0], dtype=torch.bool),
)
