import importlib
import json
import os
import shutil
import stat
import subprocess
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from support import fake_comfyui as fake

import comfy_kitchen as ck
from comfy_kitchen.cli import install_comfyui, main
from comfy_kitchen.cli.comfyui_folder import custom_nodes_argument, torch_of
from comfy_kitchen.integrations.comfyui import contents, installer
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.variants import TorchBuild, find_installed

NODES = installer.PACKAGE / "integrations" / "comfyui"
TORCH_VERSION = "cuda: Optional[str] = {!r}\nhip: Optional[str] = {!r}\nrocm = None\n"


def copy_folder(source, target):
    """Wine 8 lacks the system call of `copytree`'s default."""
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile)


@pytest.fixture
def comfyui(tmp_path):
    return fake.comfyui(tmp_path / "Zoë's 画 [1]" / "ComfyUI")


@pytest.fixture
def pack(comfyui):
    return comfyui / "custom_nodes" / "comfy-kitchen"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Only the plugins in this folder are installed, and the library is cut down to the nodes, which is quicker."""
    site = tmp_path / "site"
    copy_folder(NODES, site / "comfy_kitchen/integrations/comfyui")
    monkeypatch.setattr(installer, "PACKAGE", site / "comfy_kitchen")

    def installed():
        with monkeypatch.context() as patch:
            importlib.invalidate_caches()
            patch.setattr("importlib.util.find_spec", lambda name: PathFinder.find_spec(name, [str(site)]))
            return find_installed()

    monkeypatch.setattr(install_comfyui, "find_installed", installed)
    return site


def install(folder, *options):
    return main(["install-comfyui", str(folder), *options])


def snapshot(folder):
    return {name: (folder / name).read_bytes() for name in contents.files_in(folder)}


def entries(comfyui):
    return sorted(os.listdir(comfyui / "custom_nodes"))


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=True)
    except OSError as error:
        pytest.skip(f"no links here: {error}")
    if not path.is_symlink():
        pytest.skip("Wine only pretends to make links")


def test_the_copy_serves_comfyui_and_the_commands_after_pip_has_put_upstream_back(comfyui, pack, tmp_path, python):
    assert install(comfyui) == 0
    site = fake.upstream(tmp_path / "site")
    seen = fake.start(python, comfyui, site)
    assert [file for file in seen["modules"].values() if not Path(file).is_relative_to(pack.resolve())] == []
    assert seen["said"] == [f"comfy-kitchen: using {ck.__version__} from {pack.resolve()}"]
    assert seen["nodes"] == ["KitchenAccelerate", "KitchenLoraLoader", "KitchenQuantizedLoader"]
    assert not seen["torch_came_early"]

    report = json.loads(python(str(pack), "doctor", "--json", path=[site]).stdout)
    assert Path(report["folder"]) == pack.resolve() / "library" / "comfy_kitchen"
    assert [(item["version"], item["running"]) for item in report["node_packs"]] == [(ck.__version__, True)]
    assert "upstream's 0.2.50" in report["notes"][0]
    assert report["problems"] == []
    if selection.chosen:
        # The plugin's rpath leads nowhere from here, so this is the runtime that torch had loaded.
        (chosen,) = (Path(item["folder"]) for item in report["variants"] if item["chosen"])
        assert chosen.is_relative_to(pack.resolve())
        assert [runtime["used_by_torch"] for runtime in report["runtimes"]] == [True]

    before = snapshot(pack)
    done = python(str(pack), "install-comfyui", str(comfyui), path=[site], PYTHONIOENCODING="ascii")
    assert (done.returncode, snapshot(pack)) == (0, before), done.stderr
    assert python(str(pack), "install-comfyui", str(comfyui), "--remove", path=[site]).returncode == 0
    assert entries(comfyui) == []


def test_a_damaged_copy_does_not_pass_itself_on(site, comfyui, pack, python):
    install(comfyui)
    (pack / "library/comfy_kitchen/integrations/comfyui/host.py").unlink()
    done = python(str(pack), "install-comfyui", str(comfyui))
    assert done.returncode == 1
    assert "host.py is missing" in done.stderr


def test_every_plugin_of_this_version_is_copied(site, comfyui, pack, capsys):
    fake.plugin(site, "cu12", "12.9")
    fake.plugin(site, "cu13", "13.0")
    fake.plugin(site, "rocm", "7.0", version="0.2.44+0")
    assert install(comfyui) == 0
    assert sorted(os.listdir(pack / "library")) == ["comfy_kitchen", "comfy_kitchen_cu12", "comfy_kitchen_cu13"]
    assert f"Installed comfy-kitchen {ck.__version__} in {pack} (kernels: cu12, cu13)" in capsys.readouterr().out
    assert contents.damage(pack) is None


@pytest.mark.parametrize(
    ("environment", "cuda", "hip", "build", "missing"),
    [
        ("../python_embeded/Lib", "12.8", None, TorchBuild("cuda", "12.8"), "cu12 kernels"),
        (".venv/lib/python3.12", None, "7.1.5", TorchBuild("hip", "7.1.5"), "rocm kernels"),
        ("venv/Lib", "13.0", None, TorchBuild("cuda", "13.0"), None),
        ("venv/Lib", None, None, TorchBuild(None, ""), None),
    ],
)
def test_the_kernels_are_held_against_comfyuis_own_torch(site, comfyui, capsys, environment, cuda, hip, build, missing):
    fake.plugin(site, "cu13", "13.0")
    fake.write(comfyui, {f"{environment}/site-packages/torch/version.py": TORCH_VERSION.format(cuda, hip)})
    assert torch_of(comfyui / "custom_nodes") == build
    assert install(comfyui) == 0
    warning = capsys.readouterr().err
    assert missing in warning if missing else warning == ""


def test_a_comfyui_that_is_too_new_is_told_at_once(site, comfyui, capsys):
    fake.write(comfyui, {"comfy/new.py": "from comfy_kitchen import teleport"})
    assert install(comfyui) == 0
    assert "comfy_kitchen.teleport in comfy/new.py:1" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["{}", "{}/", '"{}"', '{}"', " {} ", "{}/..", "{}/custom_nodes", ".", "~"])
def test_the_folder_as_people_type_it(comfyui, monkeypatch, form):
    monkeypatch.chdir(comfyui)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(comfyui))
    assert custom_nodes_argument(form.format(comfyui)).samefile(comfyui / "custom_nodes")


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "is not a folder"), ("main.py", "is not a folder"), ("comfy", "no custom_nodes")]
)
def test_another_folder_is_refused(comfyui, capsys, name, message):
    with pytest.raises(SystemExit, match="2"):
        install(comfyui / name)
    error = capsys.readouterr().err
    assert "COMFYUI_DIR" in error
    assert message in error


def test_an_empty_argument_is_not_the_current_folder(comfyui, monkeypatch):
    monkeypatch.chdir(comfyui)
    with pytest.raises(SystemExit, match="2"):
        install("")


def test_custom_nodes_is_made_if_comfyui_has_none(site, comfyui, pack):
    pack.parent.rmdir()
    assert (install(comfyui, "--remove"), pack.parent.exists()) == (0, False)
    assert (install(comfyui), contents.damage(pack)) == (0, None)


@pytest.mark.parametrize("lost", ["record.json", "__init__.py", "library/comfy_kitchen/integrations/comfyui/host.py"])
def test_a_second_run_repairs_and_leaves_nothing_old(site, comfyui, pack, capsys, lost):
    fake.plugin(site, "cu12", "12.9")
    install(comfyui)
    fresh = snapshot(pack)
    fake.write(pack, {"library/comfy_kitchen/old.py": "", "__pycache__/a.pyc": "", "library/.DS_Store": ""})
    (pack / lost).unlink()
    assert contents.damage(pack) == f"{lost} is missing or unreadable"
    assert install(comfyui) == 0
    assert (snapshot(pack), entries(comfyui)) == (fresh, ["comfy-kitchen"])
    assert f"Replaced the earlier {pack}" in capsys.readouterr().out


def test_a_killed_runs_folder_is_cleared_but_not_that_of_one_at_work(site, comfyui, pack):
    killed, working = ".comfy-kitchen-0123abcd.disabled", ".comfy-kitchen-4567abcd.disabled"
    fake.write(pack.parent, {f"{name}/new/__init__.py": "" for name in (killed, working)})
    os.utime(pack.with_name(killed), (10**9, 10**9))
    assert install(comfyui) == 0
    assert entries(comfyui) == [working, "comfy-kitchen"]


def test_a_read_only_package_gives_a_copy_that_can_be_replaced(site, comfyui, pack):
    (site / "comfy_kitchen/integrations/comfyui/__init__.py").chmod(stat.S_IREAD)
    install(comfyui)
    assert (pack / "__init__.py").stat().st_mode & stat.S_IWRITE


@pytest.mark.parametrize("error", [PermissionError("in use"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("step", ["copy", "comfy-kitchen", "twin", "new"])
def test_a_failed_run_leaves_all_as_it_was(site, comfyui, pack, monkeypatch, step, error):
    install(comfyui)
    copy_folder(pack, pack.with_name("twin"))
    fake.plugin(site, "cu12", "12.9")
    before, rename = snapshot(comfyui), Path.rename

    def fail(*_):
        raise error

    monkeypatch.setattr(Path, "rename", lambda path, to: fail() if path.name == step else rename(path, to))
    if step == "copy":
        monkeypatch.setattr(shutil, "copyfile", fail)
    assert install(comfyui) in (1, 130)
    assert (snapshot(comfyui), entries(comfyui)) == (before, ["comfy-kitchen", "twin"])


@pytest.mark.parametrize(
    "files",
    [
        {"comfy-kitchen": "a file"},
        {"comfy-kitchen/__init__.py": "import comfy_kitchen.integrations.comfyui"},
        {"comfy-kitchen/comfy_kitchen/__init__.py": "", "comfy-kitchen/.git/HEAD": "a clone"},
        {"comfy-kitchen/library/comfy_kitchen/__init__.py": "another node's own copy"},
    ],
)
def test_what_is_not_ours_is_neither_replaced_nor_removed(site, comfyui, capsys, files):
    before = snapshot(fake.write(comfyui / "custom_nodes", files))
    assert install(comfyui) == 1
    assert "is not our node pack" in capsys.readouterr().err
    assert install(comfyui, "--remove") == 0
    assert "no node pack of ours" in capsys.readouterr().out
    assert snapshot(comfyui / "custom_nodes") == before


@pytest.mark.parametrize("options", [[], ["--remove"]])
@pytest.mark.parametrize("name", ["example_workflows/mine.json", "mine.py", "library/comfy_kitchen/notes.txt"])
def test_a_users_file_in_our_folder_stops_the_command(site, comfyui, pack, capsys, name, options):
    install(comfyui)
    before = snapshot(fake.write(pack, {name: "mine"}))
    assert install(comfyui, *options) == 1
    assert f"not ours: {name}." in capsys.readouterr().err
    assert snapshot(pack) == before


@pytest.mark.parametrize(("options", "left"), [([], ["comfy-kitchen"]), (["--remove"], [])])
def test_all_other_copies_go_and_other_nodes_stay(site, comfyui, pack, capsys, options, left):
    install(comfyui)
    others = fake.write(pack.parent, {"other/__init__.py": "", ".disabled/off/__init__.py": "", "single.py": ""})
    copies = [others / name for name in ("comfy-kitchen - Copy", "comfy-kitchen.disabled", ".disabled/comfy-kitchen")]
    for copy in copies:
        copy_folder(pack, copy)
    copies.append(copy_folder(NODES, others / "without library"))
    assert install(comfyui, *options) == 0
    assert entries(comfyui) == [".disabled", *left, "other", "single.py"]
    assert os.listdir(others / ".disabled") == ["off"]
    printed = capsys.readouterr().out
    assert [copy for copy in copies if f"{copy}\n" not in printed] == []


@pytest.mark.parametrize("options", [[], ["--remove"]])
@pytest.mark.parametrize("is_dangling", [False, True])
def test_a_link_to_the_installed_nodes_goes_and_they_stay(site, comfyui, pack, tmp_path, is_dangling, options):
    before = snapshot(site)
    link(pack, (tmp_path / "gone" if is_dangling else site) / "comfy_kitchen/integrations/comfyui")
    assert install(comfyui, *options) == 0
    assert not pack.is_symlink()
    assert (entries(comfyui), snapshot(site)) == ([] if options else ["comfy-kitchen"], before)


@pytest.mark.skipif(os.name != "nt", reason="junctions are Windows' own")
def test_a_junction_goes_and_what_it_led_to_stays(site, comfyui, pack):
    before, nodes = snapshot(site), site / "comfy_kitchen/integrations/comfyui"
    subprocess.run(["cmd", "/c", "mklink", "/J", pack, nodes], capture_output=True, check=False)
    if not (pack / "__init__.py").exists():
        pytest.skip("no junctions here")
    assert install(comfyui) == 0
    assert (contents.damage(pack), snapshot(site)) == (None, before)


def test_a_package_with_upstreams_files_in_it_is_not_copied(site, comfyui, monkeypatch, capsys):
    shutil.rmtree(site)
    fake.write(fake.ours(site), {"comfy_kitchen/backends/cuda/__init__.py": ""})
    monkeypatch.syspath_prepend(site)
    assert install(comfyui) == 1
    assert "mixes two installations" in capsys.readouterr().err
    assert entries(comfyui) == []
