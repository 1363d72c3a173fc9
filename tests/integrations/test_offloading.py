"""Offloading with the real accelerate and diffusers keeps codes and scales, and so every bit of the result."""

import copy

import pytest
import torch
from support.weights import KINDS, ONE_PER_LAYOUT, assert_same_weight, make_layers, make_weight, parts_of

accelerate = pytest.importorskip("accelerate")
hooks = pytest.importorskip("diffusers.hooks")

CPU = torch.device("cpu")
ACCELERATE = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, CPU),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "dispatch": lambda model, folder: accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=folder),
}


def by_groups(kind, to_disk=False, **options):
    def offload(model, folder):
        path = str(folder) if to_disk else None
        hooks.apply_group_offloading(model, CPU, offload_type=kind, offload_to_disk_path=path, **options)

    return offload


GROUPS = {
    "leaves": by_groups("leaf_level"),
    "kept_copies": by_groups("leaf_level", low_cpu_mem_usage=True),
    "leaves_on_disk": by_groups("leaf_level", True),
    "blocks_on_disk": by_groups("block_level", True, num_blocks_per_group=1),
}


def result_and_gradient(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.sum(), x)[0]


def stored_bytes(weight):
    return sum(part.nbytes for part in parts_of(weight).values())


@pytest.mark.parametrize("way", [*ACCELERATE, *GROUPS])
@pytest.mark.parametrize("kind", KINDS)
def test_an_offloaded_model_gives_the_same_bits(kind, way, tmp_path):
    model, x = make_layers(kind), torch.randn(3, 256, dtype=torch.bfloat16)
    want, size = result_and_gradient(model, x), stored_bytes(model[1].weight)
    (ACCELERATE | GROUPS)[way](model, tmp_path)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert torch.equal(model(x), want[0])
    assert all(map(torch.equal, result_and_gradient(model, x), want))
    assert model[1].weight.is_meta == (way in ACCELERATE)
    if "dis" in way:
        assert size < sum(file.stat().st_size for file in tmp_path.iterdir()) < 2 * size + 12000


@pytest.mark.parametrize("way", ACCELERATE)
def test_removing_the_hooks_brings_the_weights_back(way, tmp_path):
    model = make_layers("nvfp4")
    before = copy.deepcopy(model)
    ACCELERATE[way](model, tmp_path)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert isinstance(model[1].weight, torch.nn.Parameter)
    assert_same_weight(model[1].weight, before[1].weight)


def test_tied_weights_and_shared_scales(tmp_path):
    model, x = make_layers("fp8"), torch.randn(3, 256, dtype=torch.bfloat16)
    tied = copy.deepcopy(model)
    tied[1].weight = tied[0].weight
    model[1].weight.data = model[1].weight._copy_with(params=model[0].weight.params)
    for layers, offload in ((tied, ACCELERATE["dispatch"]), (model, GROUPS["blocks_on_disk"])):
        want = layers(x)
        offload(layers, tmp_path)
        assert torch.equal(layers(x), want)


def test_a_quantized_buffer_keeps_its_values_while_its_group_is_on_disk(tmp_path):
    model, weight = make_layers("int8"), make_weight("w4a8")
    model[0].register_buffer("table", weight.clone())
    GROUPS["leaves_on_disk"](model, tmp_path)
    model(torch.randn(3, 256, dtype=torch.bfloat16))
    assert_same_weight(model[0].table, weight)


@pytest.mark.parametrize(
    ("offload", "error", "message"),
    [(ACCELERATE["disk"], TypeError, "float model"), (GROUPS["leaves_on_disk"], KeyError, "INT8")],
)
def test_a_folder_of_the_float_model_is_not_read_as_codes(offload, error, message, tmp_path):
    offload(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(2))), tmp_path)
    offload(model := make_layers("int8"), tmp_path)
    with pytest.raises(error, match=message):
        model(torch.randn(3, 256, dtype=torch.bfloat16))


@pytest.mark.parametrize("kind", ONE_PER_LAYOUT)
def test_accelerate_counts_codes_and_scales(kind):
    model = make_layers(kind)
    layer = stored_bytes(model[0].weight) + model[0].bias.nbytes
    for dtype in (None, torch.float16):
        sizes = accelerate.utils.compute_module_sizes(model, dtype=dtype)
        assert (sizes["0"], sizes["1"], sizes[""]) == (layer, layer, 2 * layer)
    assert accelerate.utils.compute_module_sizes(model, buffers_only=True)[""] == 0
    # accelerate keeps room for one more layer. As floats, the two layers alone would take 2**18 bytes.
    assert 3 * layer < 2**18
    assert set(accelerate.infer_auto_device_map(model, {"cpu": 3 * layer}).values()) == {"cpu"}
    assert "disk" in accelerate.infer_auto_device_map(model, {"cpu": 2 * layer - 1}).values()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "groups", "stream", "disk", "disk_stream"])
@pytest.mark.parametrize("kind", ONE_PER_LAYOUT)
def test_offloading_from_a_gpu(kind, way, tmp_path):
    model, x = make_layers(kind), torch.randn(3, 256, dtype=torch.bfloat16, device="cuda")
    want = result_and_gradient(copy.deepcopy(model).cuda(), x)
    if way.endswith("offload"):
        getattr(accelerate, way)(model, *[tmp_path] * ("disk" in way), execution_device=x.device)
    else:
        options = {"use_stream": "stream" in way, "offload_to_disk_path": str(tmp_path) if "disk" in way else None}
        hooks.apply_group_offloading(model, x.device, offload_type="leaf_level", **options)
    for _ in range(2):
        assert all(map(torch.equal, result_and_gradient(model, x), want))
    assert not any(part.is_cuda for part in parts_of(model[1].weight).values())
