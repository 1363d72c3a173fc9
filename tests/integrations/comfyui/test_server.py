"""The node pack in the real server, through its HTTP API."""

import json
import re

import pytest
import small
import torch
from server import PACK, prepare, running
from workflows import latent_of, messages, node, workflow, write_models

NODES = ["KitchenAccelerate", "KitchenLoraLoader", "KitchenQuantizedLoader"]
EXAMPLES = sorted((PACK / "example_workflows").glob("*.json"))
WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    write_models(base)
    prepare(base)
    with running(base) as server:
        yield server


LORA = node("LoraLoaderModelOnly", lora_name="small.safetensors", strength_model=1.0)
ACCELERATE = node("KitchenAccelerate", attention="auto", cuda_graphs="auto")


def test_a_workflow_is_accelerated_and_bypassing_the_node_restores_it(server):
    exact, _ = latent_of(
        server, workflow(LORA, loader=node("UNETLoader", unet_name="small.safetensors", weight_dtype="default"))
    )
    without_lora, _ = latent_of(server, workflow())
    plain, _ = latent_of(server, workflow(LORA))
    assert 0 < small.error(plain, exact) < 0.025
    assert small.error(without_lora, exact) > 0.1
    assert "blocks fused" not in server.log()

    accelerated, cached = latent_of(server, workflow(LORA, ACCELERATE))
    assert "loader" in cached
    assert small.error(accelerated, plain) < 0.025
    (report,) = (line for line in server.log().splitlines() if "blocks fused" in line)
    assert int(re.search(r"(\d+) of \d+ blocks fused", report)[1]) >= 4  # two double and two single ones

    bypassed, cached = latent_of(server, workflow(LORA))
    assert {"loader", LORA["class_type"]} <= set(cached)
    assert torch.equal(bypassed, plain)


def test_a_wrong_pattern_ends_the_workflow_with_its_reason(server):
    loader = node("KitchenQuantizedLoader", unet_name="small.safetensors", format="int8", exclude="mod")
    (failure,) = messages(server.run(workflow(loader=loader)), "execution_error")
    assert "exclude: 'mod' matches no layer. Did you mean '*mod*'?" in failure["exception_message"]


@pytest.mark.parametrize("name", NODES)
def test_everything_has_a_tooltip(server, name):
    info = server.request(f"/object_info/{name}")[name]
    assert info["description"]
    assert info["display_name"].startswith("Kitchen ")
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    assert inputs
    assert [input for input, (_, options) in inputs.items() if not options.get("tooltip")] == []
    assert len(list(filter(None, info["output_tooltips"]))) == len(info["output"])


def test_the_examples_are_among_the_templates(server):
    assert server.request("/workflow_templates") == {"comfy-kitchen": [path.stem for path in EXAMPLES]}


def assert_fits(value, kind, options):
    choices = options.get("options") if kind == "COMBO" else kind
    if isinstance(choices, list):
        # The models of an example are not on this machine.
        assert value in choices or value.endswith(".safetensors")
    elif kind in ("INT", "FLOAT"):
        assert isinstance(value, int if kind == "INT" else (int, float))
        assert options.get("min", value) <= value <= options.get("max", value)
    else:
        assert isinstance(value, str if kind == "STRING" else bool)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_fits_the_servers_nodes(server, path):
    example, known = json.loads(path.read_text("utf-8")), server.request("/object_info")
    nodes, ends, starts = {node["id"]: node for node in example["nodes"]}, set(), set()
    assert {"KitchenAccelerate", "KitchenQuantizedLoader"} <= {node["type"] for node in nodes.values()}
    for id, item in nodes.items():
        info, sockets, widgets = known[item["type"]], [], []
        for name, (kind, *options) in (info["input"]["required"] | info["input"].get("optional", {})).items():
            if isinstance(kind, list) or kind in WIDGETS:
                widgets.append((kind, options := options[0] if options else {}))
                if options.get("control_after_generate"):
                    widgets.append((["fixed", "increment", "decrement", "randomize"], {}))
            else:
                sockets.append((name, kind))
        assert [(input["name"], input["type"]) for input in item["inputs"]] == sockets
        assert [output["type"] for output in item["outputs"]] == info["output"]
        for value, (kind, options) in zip(item["widgets_values"], widgets, strict=True):
            assert_fits(value, kind, options)
        ends |= {(input["link"], id, slot, input["type"]) for slot, input in enumerate(item["inputs"])}
        starts |= {(link, id, slot, out["type"]) for slot, out in enumerate(item["outputs"]) for link in out["links"]}
    assert starts == {(link, source, slot, kind) for link, source, slot, _, _, kind in example["links"]}
    assert ends == {(link, target, slot, kind) for link, _, _, target, slot, kind in example["links"]}
    assert (example["last_node_id"], example["last_link_id"]) == (max(nodes), max(example["links"])[0])
