import pytest
import torch.distributed as dist

pytest.importorskip("diffusers.models")

from support import context_parallel, ranks

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return ranks.outcomes_of(context_parallel, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("step", context_parallel.STEPS)
def test_two_ranks_give_what_one_does(outcomes, step):
    for outcome in outcomes:
        assert outcome[step] == "passed", outcome[step]
