"""Real CMake runs: one toolkit per build, and a reused folder that never keeps an old one."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import windows_sdk
from building import MANIFEST, ROOT, prefix_of, refusal, runtimes_linked, succeed

from comfy_kitchen.audit import audit


class Folder:
    """A build folder."""

    def __init__(self, tree, name="build folder"):
        self.path = tree.parent / name
        self.module = self.path / "_C.abi3.so"
        self.command = ["cmake", "-S", tree, "-B", self.path, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}"]

    def configure(self, *options, **variables):
        return succeed(*self.command, *options, **variables)

    def refuse(self, *options, **variables):
        output = refusal(*self.command, *options, **variables)
        assert "compiler identification" not in output, "the error should come before any compiler is tried"
        return output

    def build(self, *options, **variables):
        """Returns how many sources were compiled."""
        self.configure(*options, **variables)
        return succeed("cmake", "--build", self.path, **variables).count("] Building ")

    @property
    def record(self):
        return json.loads((self.path / "package" / "build.json").read_text())


@pytest.fixture
def folder(tree):
    return Folder(tree)


@pytest.fixture
def decoy(wheels, tmp_path):
    """A CUDA 11 runtime, as a distribution's package leaves one."""
    library = tmp_path / "system" / "lib" / "libcudart.so.11.0"
    library.parent.mkdir(parents=True)
    (tmp_path / "decoy.c").write_text("int cudaLaunchKernel(void) { return 0; }\n")
    succeed("gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", tmp_path / "decoy.c", "-o", library)
    library.with_name("libcudart.so").symlink_to(library.name)
    return library


def on_search_paths(library):
    folder = library.parent
    return {"LIBRARY_PATH": folder, "CMAKE_PREFIX_PATH": folder.parent, "LDFLAGS": f"-L{folder}"}


@pytest.fixture
def toolkit(toolchain, tmp_path):
    """A private CUDA 13 toolkit that a test may damage, laid out as NVIDIA's installer does, in a path with a space."""
    source, root = prefix_of(toolchain("cu13")), tmp_path / "my cuda"
    shutil.copytree(source / "bin" / "crt", root / "bin" / "crt")
    for program in ("nvcc", "nvcc.profile", "cudafe++", "fatbinary", "nvlink", "ptxas"):
        shutil.copy(source / "bin" / program, root / "bin")
    (root / "nvvm").symlink_to(source / "nvvm")
    shutil.copytree(source / "targets", root / "targets", symlinks=True, ignore=shutil.ignore_patterns("libnvptx*"))
    return root


def cudart_of(root, major=13):
    return next(root.glob(f"targets/*/lib/libcudart.so.{major}"))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.path.rglob("*")}


def test_cu12_then_cu13_in_one_folder(tree, folder, toolchain):
    neighbour = Folder(tree, "other variant")
    neighbour.configure("-DCOMFY_CUDA_ARCHS=86", **toolchain("cu12"))
    untouched = snapshot(neighbour)

    assert folder.build("-DCOMFY_CUDA_ARCHS=75-real;86", "-DCK_WARNINGS_AS_ERRORS=ON", **toolchain("cu12")) == 2
    assert runtimes_linked(folder.module) == ["libcudart.so.12"]
    assert folder.build(**toolchain("cu12")) == 0

    assert folder.build(**toolchain("cu13")) == 2
    assert runtimes_linked(folder.module) == ["libcudart.so.13"]
    assert (folder.record["variant"], folder.record["architectures"]) == ("cu13", ["75-real", "86"])
    assert audit(folder.module, variant="cu13").modules[0].architectures == ["75-real", "86-real", "86-virtual"]
    state = (folder.path / "CMakeCache.txt").read_text() + (folder.path / "build.ninja").read_text()
    assert "CK_WARNINGS_AS_ERRORS:BOOL=ON" in state
    assert str(prefix_of(toolchain("cu12"))) not in state
    assert snapshot(neighbour) == untouched

    (tree / "csrc" / "binding" / "module.cpp").touch()
    assert folder.build(**toolchain("cu13")) == 1


def test_a_compiler_changed_with_dash_d_keeps_the_architectures(folder, toolchain):
    old, new = toolchain("cu12"), toolchain("cu13")
    folder.configure(
        f"-DCMAKE_CUDA_COMPILER={old['CUDACXX']}", f"-DCMAKE_CXX_COMPILER={old['CXX']}", COMFY_CUDA_ARCHS="89"
    )
    folder.build(f"-DCMAKE_CUDA_COMPILER={new['CUDACXX']}", f"-DCMAKE_CXX_COMPILER={new['CXX']}")
    assert runtimes_linked(folder.module) == ["libcudart.so.13"]
    assert folder.record["architectures"] == ["89"]


def test_cmakefiles_left_without_a_cache(folder, toolchain):
    folder.build(COMFY_CUDA_ARCHS="86-real", **toolchain("cu12"))
    (folder.path / "CMakeCache.txt").unlink()
    folder.configure(COMFY_CUDA_ARCHS="86-real", **toolchain("cu13"))
    assert not list(folder.path.glob("CMakeFiles/_C.dir/**/*.o"))
    assert folder.build(**toolchain("cu13")) == 2
    assert runtimes_linked(folder.module) == ["libcudart.so.13"]


def test_a_link_that_now_leads_to_another_toolkit(folder, toolchain, tmp_path):
    link = tmp_path / "cuda"
    for variant, runtime in (("cu12", "libcudart.so.12"), ("cu13", "libcudart.so.13")):
        link.unlink(missing_ok=True)
        link.symlink_to(prefix_of(toolchain(variant)))
        assert folder.build(CUDA_HOME=link, COMFY_CUDA_ARCHS="86-real", CXX=toolchain("cu12")["CXX"]) == 2
        assert runtimes_linked(folder.module) == [runtime]


def test_a_replaced_cudart_or_other_python_headers_reset_the_folder(folder, toolkit, tmp_path):
    settings = {"CUDA_HOME": toolkit, "COMFY_CUDA_ARCHS": "86-real"}
    folder.build(**settings)
    os.utime(cudart_of(toolkit), (1, 1))
    assert folder.build(**settings) == 2

    headers = shutil.copytree(sysconfig.get_path("include"), tmp_path / "other headers")
    assert folder.build(f"-DPython_INCLUDE_DIR={headers}", **settings) == 2
    assert sysconfig.get_path("include") not in (folder.path / "build.ninja").read_text()


def test_another_python_brings_its_own_headers(folder, toolchain):
    other = next(prefix_of(toolchain("cu13")).parent.glob("python-*/bin/python"))
    headers = succeed(other, "-c", "import sysconfig; print(sysconfig.get_path('include'))").strip()
    folder.configure(COMFY_CUDA_ARCHS="86-real", **toolchain("cu13"))
    assert "the toolchain changed" in folder.configure(f"-DPython_EXECUTABLE={other}", **toolchain("cu13"))
    rules = (folder.path / "build.ninja").read_text()
    assert headers in rules
    assert headers == sysconfig.get_path("include") or sysconfig.get_path("include") not in rules


def test_other_cudarts_on_the_search_path_are_not_linked(folder, toolchain, toolkit, decoy):
    # This host compiler has CUDA 12's runtime in its own lib folder.
    folder.build(CUDA_HOME=toolkit, CXX=toolchain("cu12")["CXX"], COMFY_CUDA_ARCHS="86", **on_search_paths(decoy))
    assert runtimes_linked(folder.module) == ["libcudart.so.13"]


def test_a_toolkit_without_cudart_does_not_borrow_one(folder, toolkit, decoy):
    for library in cudart_of(toolkit).parent.glob("libcudart.so*"):
        library.unlink()
    output = folder.refuse(CUDA_HOME=toolkit, **on_search_paths(decoy))
    assert f"{toolkit}/bin/nvcc is CUDA 13" in output
    assert f"{decoy} is not its own" in output


def test_a_cudart_of_another_major_under_the_right_name(folder, toolkit, decoy):
    link = cudart_of(toolkit)
    link.unlink()
    link.symlink_to(decoy)
    output = folder.refuse(CUDA_HOME=toolkit)
    assert f"{toolkit}/bin/nvcc is CUDA 13" in output
    assert f"another toolkit's: {decoy}" in output


def test_linker_flags_that_name_a_cudart(folder, toolchain, decoy):
    output = folder.refuse(LDFLAGS=decoy, **toolchain("cu13"))
    assert str(decoy) in output
    assert toolchain("cu13")["CUDACXX"] in output


def test_a_separate_cudart_folder_must_be_of_the_same_release(folder, toolchain, toolkit):
    foreign = cudart_of(prefix_of(toolchain("cu12")), 12).parents[1]
    output = folder.refuse(f"-DCK_CUDART_ROOT={foreign}", CUDA_HOME=toolkit)
    assert f"{toolkit}/bin/nvcc is CUDA 13.0, but {foreign}/include/cuda_runtime_api.h is from CUDA 12.9" in output

    own = cudart_of(prefix_of(toolchain("cu13")))
    assert str(own) in folder.configure(f"-DCK_CUDART_ROOT={own.parents[1]}", CUDA_HOME=toolkit)


def test_a_plugin_is_not_built_with_the_other_major(folder, toolchain):
    assert "cannot build the cu12 plugin" in folder.refuse("-DCK_PACKAGE=comfy_kitchen_cu12", **toolchain("cu13"))


def test_missing_or_foreign_python_headers(folder, toolchain, tmp_path):
    option = f"-DPython_INCLUDE_DIR={tmp_path}"
    assert f"There is no Python.h in {tmp_path}" in folder.refuse(option, **toolchain("cu13"))
    (tmp_path / "Python.h").touch()
    (tmp_path / "patchlevel.h").write_text('#define PY_VERSION "3.8.10"\n')
    assert "are those of 3.8" in folder.refuse(option, **toolchain("cu13"))


@pytest.mark.parametrize(
    ("variant", "typed", "message"),
    [
        ("cu13", "70;86", "CUDA 13.0 cannot build '70'"),
        ("cu12", "6.0", "CUDA 12.9 cannot build '6.0'"),
        ("cu12", "86a", "cannot build '86a'"),
        ("cu13", "ampere", "'ampere' is not an architecture"),
        ("rocm", "gfx9999", "cannot build 'gfx9999'"),
    ],
)
def test_an_architecture_that_cannot_be_built(folder, toolchain, variant, typed, message):
    package = f"-DCK_PACKAGE=comfy_kitchen_{variant}"
    assert message in folder.refuse(package, COMFY_CUDA_ARCHS=typed, COMFY_HIP_ARCHS=typed, **toolchain(variant))


def test_architectures_as_people_type_them(folder, toolchain):
    spellings = {
        "7.0 8.6+PTX": ["70", "86"],
        '"SM_75, compute_89;" ': ["75-real", "89-virtual"],
        "9.0;120F-Real": ["90a-real", "90-virtual", "120f-real"],
        " All": MANIFEST["cu12"]["architectures"],
    }
    for typed, meant in spellings.items():
        folder.configure(COMFY_CUDA_ARCHS=typed, **toolchain("cu12"))
        assert folder.record["architectures"] == meant


def test_arm_has_its_own_list(folder, toolchain):
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_CROSSCOMPILING_EMULATOR=env"]
    folder.configure(*target, COMFY_CUDA_ARCHS="all", **toolchain("cu13"))
    assert folder.record["architectures"] == MANIFEST["cu13"]["architectures_aarch64"]


def test_the_default_is_this_machines_gpus(folder, toolchain, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\nprintf '8.9\\n7.0\\n8.9\\n'\n")
    program.chmod(0o755)
    output = folder.configure(PATH=f"{tmp_path}:{os.environ['PATH']}", **toolchain("cu13"))
    assert "leaving out sm_70" in output
    assert folder.record["architectures"] == ["89"]


def test_cuda_home_as_people_type_it(folder, toolkit):
    for typed in (f"{toolkit}/", f' "{toolkit}" ', f"~/{toolkit.name}", toolkit / "bin", toolkit / "bin" / "nvcc"):
        output = folder.configure(CUDA_HOME=typed, HOME=toolkit.parent, COMFY_CUDA_ARCHS="86")
        assert f"with {toolkit}/bin/nvcc and {cudart_of(toolkit)}" in output


def test_a_wrong_cuda_home_is_not_replaced_by_the_nvcc_on_path(folder, toolchain, tmp_path):
    path = f"{os.environ['PATH']}:{Path(toolchain('cu13')['CUDACXX']).parent}"
    assert f"CUDA_HOME is '{tmp_path}', but there is no nvcc" in folder.refuse(CUDA_HOME=tmp_path, PATH=path)


def test_cuda_then_rocm_in_one_folder(folder, toolchain):
    folder.build(COMFY_CUDA_ARCHS="86-real", **toolchain("cu13"))
    folder.build(COMFY_KITCHEN_BUILD="ROCm ", COMFY_HIP_ARCHS="GFX1100, 1201", **toolchain("rocm"))
    assert runtimes_linked(folder.module) == ["libamdhip64.so.6"]
    assert audit(folder.module, variant="rocm").modules[0].architectures == ["gfx1100", "gfx1201"]
    assert {"$ORIGIN/../torch/lib", "$ORIGIN/../_rocm_sdk_core/lib"} <= set(
        audit(folder.module, variant="rocm").modules[0].rpath
    )


BANNER = "Microsoft (R) C/C++ Optimizing Compiler Version {} for {}"


@pytest.fixture
def with_cl(tmp_path):
    """The PATH of a Visual Studio prompt."""
    return lambda banner: f"{windows_sdk.write_cl(tmp_path / 'Visual Studio', banner).parent}:{os.environ['PATH']}"


@pytest.fixture
def cuda_on_windows(folder, toolkit):
    """Configures until it is refused, or reaches the host compiler, which is missing."""

    def configure(**variables):
        options = [*windows_sdk.cmake_options(), "-DCMAKE_CXX_COMPILER=no-compiler"]
        return refusal(*folder.command, *options, CUDA_HOME=toolkit, COMFY_CUDA_ARCHS="86", **variables)

    cudart_of(toolkit).with_name("cudart_static.lib").touch()
    return configure


@pytest.mark.parametrize("variant", ["cu13", "rocm"])
def test_windows_without_msvc_or_with_its_32_bit_prompt(folder, toolchain, with_cl, variant):
    options = [*windows_sdk.cmake_options(), f"-DCK_PACKAGE=comfy_kitchen_{variant}"]
    settings = {name: value for name, value in toolchain(variant).items() if name != "CUDAHOSTCXX"}
    output = folder.refuse(*options, **settings)
    assert "cl.exe is not on PATH. Install the Build Tools for Visual Studio 2022" in output
    output = folder.refuse(*options, PATH=with_cl(BANNER.format("19.44.35207.1", "x86")), **settings)
    assert "builds 32-bit programs" in output
    assert 'open the "x64 Native Tools Command Prompt"' in output


@pytest.mark.skipif(sys.platform != "win32" or bool(shutil.which("cl")), reason="needs Windows without MSVC")
@pytest.mark.parametrize(("variable", "compiler"), [("CUDA_PATH", "nvcc.exe"), ("HIP_PATH", "clang++.exe")])
def test_windows_own_cmake_without_msvc(tmp_path, variable, compiler):
    toolkit = tmp_path / "Program Files" / "toolkit"
    (toolkit / "bin").mkdir(parents=True)
    (toolkit / "bin" / compiler).touch()
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-GNinja", f"-DPython_EXECUTABLE={sys.executable}"]
    assert "cl.exe is not on PATH. Install the Build Tools" in refusal(*command, **{variable: f"{toolkit}\\"})


def test_windows_needs_no_msvc_for_the_pure_package(folder):
    assert "COMFY_KITCHEN_BUILD is none" in folder.configure(*windows_sdk.cmake_options(), COMFY_KITCHEN_BUILD="none")


@pytest.mark.parametrize(
    ("banner", "tools"),
    [
        (BANNER.format("19.50.35717", "x64"), "14.50"),
        (BANNER.format("19.16.27054", "x64"), "14.16"),
        ("用于 x64 的 Microsoft (R) C/C++ 优化编译器 19.51.36014 版", "14.51"),
    ],
)
def test_a_visual_studio_that_nvcc_refuses(cuda_on_windows, with_cl, banner, tools):
    output = cuda_on_windows(PATH=with_cl(banner))
    assert "CUDA 13.0 works with MSVC 14.20 to 14.49, but" in output
    assert f"cl is MSVC {tools}." in output
    assert "vcvars64.bat -vcvars_ver=14.4 and" in output


def test_a_visual_studio_that_nvcc_takes_or_is_told_to_take(cuda_on_windows, with_cl, tmp_path):
    accepted = "comfy-kitchen: cu13 for 86"
    for version in ("19.20.27508.1", "19.49.1"):
        assert accepted in cuda_on_windows(PATH=with_cl(BANNER.format(version, "x64")))
    too_new = with_cl(BANNER.format("19.50.35717", "x64"))
    assert accepted in cuda_on_windows(PATH=too_new, NVCC_APPEND_FLAGS="-allow-unsupported-compiler")
    older = windows_sdk.write_cl(tmp_path / "2022", BANNER.format("19.44.35207", "x64"))
    assert accepted in cuda_on_windows(PATH=too_new, CUDAHOSTCXX=older)


def test_rocm_on_windows_makes_a_module_that_passes_the_audit(tree, folder, toolchain, with_cl, tmp_path):
    (tree / "csrc" / "binding" / "module.cpp").write_text(windows_sdk.MODULE)
    (tree / "csrc" / "binding" / "probe.cu").write_text(windows_sdk.KERNEL)
    sdk = tmp_path / "site packages" / "_rocm_sdk_devel"
    options = windows_sdk.write_rocm(sdk, toolchain("rocm"))
    # As in a conda prompt, on a machine where AMD's installer has put an older SDK.
    others = {"CXX": "cl", "HIP_PATH": toolchain("rocm")["ROCM_PATH"], "PATH": with_cl(BANNER.format("19.44.1", "x64"))}
    folder.build(*options, "-DCK_PACKAGE=comfy_kitchen_rocm", "-DCK_WARNINGS_AS_ERRORS=ON", ROCM_PATH=sdk, **others)
    succeed("cmake", "--install", folder.path, "--prefix", tmp_path)
    (module,) = (tmp_path / "comfy_kitchen_rocm").glob("_C*.pyd")
    report = audit(module, platform="win_amd64")
    assert report.passed, report
    assert sorted(report.modules[0].needed) == ["amdhip64_7.dll", "python3.dll"]
