"""Which comfy_kitchen a stand-in for ComfyUI gets. comfyui/test_updates.py has the real one and upstream's wheels."""

import json
import shutil
from pathlib import Path

import pytest
from support import fake_comfyui as fake

from comfy_kitchen.integrations.comfyui import contents, installer

# Like upstream, it defines an op that we define too. It fails if anything of ours is left in torch.
UPSTREAM = """
import sys

import torch

assert not hasattr(torch.ops.comfy_kitchen, "int8_linear")
assert "PythonTLSSnapshot" not in torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")
assert "rebuild_quantized_tensor" not in repr(torch.serialization.get_safe_globals())
assert "after_import" not in repr(sys.meta_path)


@torch.library.custom_op("comfy_kitchen::apply_rope1", mutates_args=())
def apply_rope1(x: torch.Tensor) -> torch.Tensor:
    return x + 1
"""
CALL = "import torch\nresult = torch.ops.comfy_kitchen.apply_rope1(torch.ones(1)).item()\n"
WITH_A_GPU = """
import torch

torch.version.cuda, torch.version.hip, torch.cuda.is_available = "12.8", None, lambda: True
"""


@pytest.fixture
def comfyui(tmp_path):
    return fake.comfyui(tmp_path.resolve() / "ComfyUI")


@pytest.fixture
def pack(comfyui):
    return installer.install(comfyui / "custom_nodes", [])[0].path


@pytest.fixture
def site(tmp_path):
    return fake.upstream(tmp_path.resolve() / "site")


def assert_all_from(folder, seen):
    assert "comfy_kitchen.tensor" in seen["modules"]
    files = [file for name, file in seen["modules"].items() if name.partition(".")[0] == "comfy_kitchen"]
    assert [file for file in files if not Path(file).is_relative_to(folder)] == []


def assert_upstream_stays(site, seen, reason):
    assert_all_from(site, seen)
    assert [name for name in seen["modules"] if name.startswith("comfy_kitchen_")] == []
    (line,) = seen["said"]
    assert reason in line
    assert "\n" not in line
    assert seen["nodes"] == []
    assert "comfy_kitchen" not in seen["stderr"]


def test_a_keyword_that_we_lack_leaves_upstream_and_nothing_of_ours(python, comfyui, pack, site):
    fake.upstream(site, source=UPSTREAM)
    model = "from . import quant_ops\ndef f(x): quant_ops.ck.apply_rope1(x, x, warp=9)"
    fake.write(comfyui, {"comfy/quant_ops.py": fake.QUANT_OPS + CALL, "comfy/model.py": model})
    seen = fake.start(python, comfyui, site)
    assert_upstream_stays(site, seen, "comfy_kitchen.apply_rope1(warp=) in comfy/model.py:2")
    assert seen["result"] == 2


def test_an_import_that_fails_halfway_is_taken_back(python, comfyui, pack, site):
    fake.upstream(site, source=UPSTREAM)
    blocker = 'import sys\nsys.modules["comfy_kitchen.fusion.report"] = None\nimport torch\n'
    # Importing a name that is None in sys.modules fails. This one comes after all ops are defined.
    fake.write(comfyui, {"comfy/quant_ops.py": blocker + fake.QUANT_OPS + CALL})
    seen = fake.start(python, comfyui, site)
    assert_upstream_stays(site, seen, "importing it failed with ModuleNotFoundError")
    assert seen["result"] == 2


def test_without_numpy_upstream_stays(python, comfyui, pack, site):
    fake.write(site, {"numpy.py": "raise ModuleNotFoundError('no\\nnumpy')"})
    assert_upstream_stays(site, fake.start(python, comfyui, site), "numpy")


@pytest.mark.parametrize(("variant", "stays"), [("", False), ("none", True)])
def test_on_a_gpu_a_copy_without_kernels_for_this_torch_gives_way(python, comfyui, pack, site, variant, stays):
    fake.plugin(pack / "library", "cu13", "13.0")
    # These hide any real kernels for CUDA 12.
    fake.write(site, {"comfy_kitchen_native/__init__.py": "", "comfy_kitchen_cu12/__init__.py": ""})
    fake.write(comfyui, {"comfy/quant_ops.py": WITH_A_GPU + fake.QUANT_OPS})
    seen = fake.start(python, comfyui, site, COMFY_KITCHEN_VARIANT=variant)
    if stays:
        assert_all_from(pack, seen)
    else:
        assert_upstream_stays(site, seen, "no kernels for torch built for CUDA 12.8")


def test_with_nothing_to_give_way_to_the_copy_serves(python, comfyui, pack, site):
    hide = "import sys, torch, numpy\nsys.path[:] = [x for x in sys.path if not Path(x, 'comfy_kitchen').exists()]\n"
    unused = "def later(): ck.teleport()\n"
    fake.write(comfyui, {"comfy/quant_ops.py": f"from pathlib import Path\n{hide}{fake.QUANT_OPS}{unused}"})
    seen = fake.start(python, comfyui, site)
    assert_all_from(pack, seen)
    (line,) = seen["said"]
    assert "no other is installed, although this ComfyUI uses what we lack: comfy_kitchen.teleport" in line


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("library/comfy_kitchen/ops/probes.py", "", "ops/probes.py has changed"),
        ("record.json", "[", "record.json is missing or unreadable"),
        ("contents.py", "def (", "SyntaxError"),
    ],
)
def test_a_damaged_copy_is_never_imported(python, comfyui, pack, site, name, content, reason):
    fake.write(pack, {name: content})
    assert_upstream_stays(site, fake.start(python, comfyui, site), reason)


def test_upstream_stays_if_another_node_has_imported_it(python, comfyui, pack, site):
    fake.write(pack.parent, {"before/prestartup_script.py": "import comfy_kitchen"})
    assert_upstream_stays(site, fake.start(python, comfyui, site), "imported before this script ran")


def test_nodes_without_a_copy_say_why_they_are_off(python, comfyui, site):
    shutil.copytree(installer.PACKAGE / "integrations" / "comfyui", comfyui / "custom_nodes" / "comfy-kitchen")
    # What is left of us when upstream is written over us.
    fake.write(site, {"comfy_kitchen/integrations/__init__.py": ""})
    assert_upstream_stays(site, fake.start(python, comfyui, site), "install-comfyui")


def test_of_several_copies_the_newest_serves_and_a_look_at_it_loads_no_torch(python, comfyui, pack, site):
    for name, version in (("a", "0.2.44+9"), ("b", "0.2.44+10")):
        record = shutil.copytree(pack, pack.with_name(name)) / contents.RECORD
        record.write_text(json.dumps(json.loads(record.read_text()) | {"version": version}))
    shutil.rmtree(pack)
    shutil.copytree(pack.with_name("a"), pack)
    look = "import importlib.util\nassert importlib.util.find_spec('comfy_kitchen')"
    fake.write(pack.parent, {"z/prestartup_script.py": look})
    seen = fake.start(python, comfyui, site)
    assert_all_from(pack.with_name("b"), seen)
    assert [line.split()[1] for line in seen["said"] if "second copy" in line] == [str(pack.with_name("a")), str(pack)]
    assert not seen["torch_came_early"]
