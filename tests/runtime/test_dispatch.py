import logging
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch

import comfy_kitchen as ck
from comfy_kitchen import constraints as c
from comfy_kitchen.registry import BackendRegistry
from comfy_kitchen.runtime import dispatch

X = torch.randn(2, 8)


def add_backend(registry, name, constraints=None):
    """One whose adaln returns its name and the arguments it got."""
    module = SimpleNamespace(adaln=lambda x, scale, shift, eps: (name, eps))
    registry.register(name, module, {"adaln": constraints or c.FunctionConstraints()})


def server(x=X, **options):
    result = ck.adaln(x, x, x, **options)
    return "eager" if torch.is_tensor(result) else result[0]


def test_every_change_to_the_registry_reaches_the_next_call(registry):
    assert server() == "eager"
    add_backend(registry, "triton")
    assert ck.adaln(X, X, X) == ("triton", 1e-6)
    ck.disable_backend("triton")
    assert server() == "eager"
    ck.enable_backend("triton")
    assert server() == "triton"
    ck.set_backend_priority("eager")
    assert server() == "eager"
    ck.disable_backend("eager")
    with pytest.raises(ck.NoCapableBackendError, match="no enabled backend"):
        server()


def test_a_choice_is_made_once_for_each_kind_of_call(registry, monkeypatch):
    asked, choose = [], registry.get_capable_backend
    monkeypatch.setattr(registry, "choices", {})
    monkeypatch.setattr(registry, "get_capable_backend", lambda *args: asked.append(1) or choose(*args))
    for x in (X, X + 1, X.half(), X[:1], X):
        server(x)
    assert len(asked) == 3
    with pytest.raises(ck.NoCapableBackendError, match="shift"):
        ck.adaln(X, X, X[:, :3])


def test_the_cache_is_bounded(registry, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_CHOICES", 5)
    for eps in range(20):
        server(eps=eps)
    assert len(registry.choices) <= 5


def test_another_partys_rules_are_asked_every_time(registry):
    def contiguous(kwargs):
        return c.ValidationResult.ok() if kwargs["x"].is_contiguous() else c.ValidationResult.fail("x", "strided")

    add_backend(registry, "triton", c.FunctionConstraints(call_rules=(contiguous,)))
    square = torch.randn(8, 8)
    assert [server(x) for x in (square.t(), square, square.t())] == ["eager", "triton", "eager"]


def test_use_backend_is_a_preference_that_nests_and_stays_in_its_thread(registry):
    add_backend(registry, "halves", c.FunctionConstraints({"x": c.ParamConstraint(frozenset({torch.float16}))}))
    seen = []
    with ck.use_backend("halves"):
        seen += server(X.half()), server(X)
        with pytest.raises(KeyError), ck.use_backend("eager"):
            raise KeyError(seen.append(server(X.half())))
        thread = threading.Thread(target=lambda: seen.append(server(X.half())))
        thread.start()
        thread.join()
        seen.append(server(X.half()))
    assert [*seen, server(X.half())] == ["halves", "eager", "eager", "eager", "halves", "eager"]


def test_the_backend_keyword_never_falls_back(registry):
    add_backend(registry, "xpu_only", c.FunctionConstraints({"x": c.ParamConstraint()}, frozenset({"xpu"})))
    with pytest.raises(ck.NoCapableBackendError) as refusal:
        server(backend="xpu_only")
    assert refusal.value.failures == {"xpu_only": "x: device must be xpu, not cpu"}
    with pytest.raises(ck.BackendNotImplementedError, match="rms_adaln"):
        ck.rms_adaln(X, X, X, backend="xpu_only")
    with pytest.raises(ck.BackendNotFoundError, match=r"tilelang.*not implemented"):
        server(backend="tilelang")
    with pytest.raises(TypeError, match="backend: must be"):
        server(backend=["eager"])


def test_explain(registry):
    add_backend(
        registry, "triton", c.FunctionConstraints({"x": c.ParamConstraint(shape_rules=(c.DivisibleBy(-1, 3),))})
    )
    explanation = ck.explain(ck.adaln, X, X, shift=X)
    assert (explanation.backend, explanation.tier) == ("eager", None)
    assert "not triton: x: must have axis -1 divisible by 3" in str(explanation)
    assert explanation.declined.keys() & {"cuda", "cu12", "hip"}
    refused = ck.explain("adaln", X.double(), X, X, backend="eager")
    assert (refused.backend, list(refused.declined)) == (None, ["eager"])
    with pytest.raises(ValueError, match="op: must be"):
        ck.explain(torch.add, X, X)


def test_each_choice_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "comfy_kitchen.dispatch"):
        server(), server()
    assert caplog.messages == ["Backend eager serves adaln"] * 2


def test_backend_modules_work_on_their_own_and_check_their_arguments(registry):
    want = ck.adaln(X, X, X)
    assert torch.equal(registry.get_implementation("adaln", kwargs={"x": X})(x=X, scale=X, shift=X), want)
    ck.disable_backend("eager")
    assert torch.equal(ck.backends.eager.adaln(X, X, X), want)
    with pytest.raises(ck.NoCapableBackendError, match="x: dtype"):
        ck.backends.eager.quantization.quantize_int8_rowwise(X.int())
    with pytest.raises(ck.BackendError):
        ck.backends.cuda.adaln(X, X, X)
    assert ck.backends.cuda._DISABLE_CUTLASS_INT8 is True


def test_a_minimum_capability_is_held_against_the_hardware():
    registry = BackendRegistry()
    add_backend(registry, "future", c.FunctionConstraints(min_compute_capability=(99, 0)))
    assert registry.validate_backend_for_call("future", "adaln", {"x": X}).failed_param == "__hardware__"
    assert c.validate_function_call(registry.get_constraints("future", "adaln"), {}, (99, 0)).success


def test_constraints_are_hashable_values():
    def make():
        return c.FunctionConstraints({"x": c.ParamConstraint(frozenset({int}), shape_rules=(c.MinDims(1),))})

    assert len({make(), make(), c.with_out_param(make())}) == 2


@pytest.mark.parametrize(
    "error",
    [
        ck.BackendNotFoundError("a", "why"),
        ck.BackendNotImplementedError("a", "f"),
        ck.NoCapableBackendError("f", {"a": "x: y"}),
    ],
)
def test_errors_cross_process_boundaries(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
