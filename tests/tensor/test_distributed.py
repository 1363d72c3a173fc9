"""Two real processes on gloo, against the results of one."""

import pytest
import torch
from support import ranks
from support.weights import make_weight

import comfy_kitchen as ck

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
two_ranks = pytest.importorskip("support.two_ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return ranks.outcomes_of(two_ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("step", two_ranks.STEPS)
def test_on_both_ranks(outcomes, step):
    for outcome in outcomes:
        assert outcome[step] == "passed", outcome[step]


@pytest.mark.parametrize(
    "weight",
    [
        lambda: make_weight("svdquant_tiled"),
        lambda: make_weight("w4a8").t(),
        lambda: make_weight("nvfp4", shape=(20, 32)),
    ],
)
def test_a_weight_that_cannot_be_sharded_says_so_and_changes_nothing(weight):
    model = torch.nn.ParameterList(torch.nn.Parameter(item, False) for item in (make_weight("int8"), weight()))
    error = (ValueError, "^1: .* cannot be sharded") if torch.__version__ >= "2.6" else (RuntimeError, "torch 2.6")
    with pytest.raises(error[0], match=error[1]):
        ck.prepare_for_fsdp(model)
    assert isinstance(model[0], ck.tensor.QuantizedTensor)
