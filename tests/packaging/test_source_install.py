"""pip, as a user runs it on the source."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

from building import ROOT, VERSION, prefix_of, runtimes_linked, succeed

from comfy_kitchen.audit import audit

PIP = [sys.executable, "-m", "pip"]


def test_a_git_url_builds_with_cuda_home_and_the_named_architectures(tree, toolchain, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        succeed(*git, *command, cwd=tree)

    site = tmp_path / "site"
    settings = {"CUDA_HOME": f"{prefix_of(toolchain('cu12'))}/", "COMFY_CUDA_ARCHS": "70;75-real;80-real"}
    succeed(*PIP, "install", "--no-deps", "--target", site, f"git+{tree.as_uri()}", **settings)

    module = site / "comfy_kitchen_native" / "_C.abi3.so"
    assert runtimes_linked(module) == ["libcudart.so.12"]
    report = audit(module, partial=True)
    assert report.passed, report
    assert report.modules[0].architectures == ["70-real", "70-virtual", "75-real", "80-real"]
    metadata = next(site.glob("comfy_kitchen-*/METADATA")).read_text()
    assert "Provides-Extra: cu12" in metadata
    assert "comfy-kitchen-cu12==" not in metadata


def test_no_toolkit_gives_the_pure_package_and_says_so(tree, tmp_path):
    hidden = {"/usr/local/cuda/bin", "/opt/cuda/bin", "/opt/rocm/llvm/bin", "/usr/local/bin", "/usr/bin", "/bin"}
    if nvcc := shutil.which("nvcc"):
        hidden.add(str(Path(nvcc).parent))
    option = f"--config-settings=cmake.define.CMAKE_IGNORE_PATH={';'.join(hidden)}"
    site = tmp_path / "site"
    output = succeed(*PIP, "install", "-v", "--no-deps", "--no-build-isolation", "--target", site, option, tree)
    assert "no CUDA or ROCm toolkit was found. Building the pure Python package" in " ".join(output.split())
    assert not list(site.rglob("*.so"))

    script = "import json, torch; torch.version.cuda = '13.0'; import comfy_kitchen as ck\n"
    script += "print(json.dumps(ck.list_backends()))"
    backends = json.loads(succeed(sys.executable, "-c", script, cwd=site).splitlines()[-1])
    assert "No native variant is installed" in backends["cuda"]["unavailable_reason"]


def test_the_sdist_holds_every_source_and_builds(wheels, tmp_path):
    sdist = wheels / f"comfy_kitchen-{VERSION}.tar.gz"
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = succeed("git", "ls-files", "CMakeLists.txt", "cmake", "comfy_kitchen", "csrc", "packaging", cwd=ROOT)
    assert not set(needed.splitlines()) - packed

    succeed(*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, sdist, COMFY_KITCHEN_BUILD=" None")
    assert audit(tmp_path / f"comfy_kitchen-{VERSION}-py3-none-any.whl").passed
