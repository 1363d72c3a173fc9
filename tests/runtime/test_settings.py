"""Environment variables, as people type them."""

import re
from pathlib import Path

import pytest

import comfy_kitchen as ck
from comfy_kitchen.runtime import scratch, settings
from comfy_kitchen.runtime.settings import ARCH, SCRATCH_MB, SELF_CHECK, SETTINGS, VARIANT

MEANT = [
    *((ARCH, typed, 86) for typed in ("86", "8.6", "sm_86", "SM86", "compute_86")),
    (ARCH, "sm_130", 130),
    *((SCRATCH_MB, typed, 16) for typed in ("16", "016", "16 MB", "16MiB")),
    *((SELF_CHECK, typed, True) for typed in ("1", "ON", "True", "yes")),
    *((SELF_CHECK, typed, False) for typed in ("0", "off", "FALSE", "no")),
    (VARIANT, "CU12", "cu12"),
    (VARIANT, "None", "none"),
    *((setting, typed, setting.default) for setting in SETTINGS for typed in ("", "Auto")),
]
MEANINGLESS = [
    *((ARCH, typed) for typed in ("ampere", "60", "6.0", "8", "86;89")),
    *((SCRATCH_MB, typed) for typed in ("0", "-1", "1.5", "2 GB", "lots")),
    (SELF_CHECK, "maybe"),
    (VARIANT, "cuda"),
]


def name_of(value):
    return getattr(value, "name", None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("setting", "typed", "value"), MEANT, ids=name_of)
def test_a_value_as_people_type_it(monkeypatch, setting, typed, value):
    for form in ("{}", " {} ", '"{}" ', "'{}'", "{}\r\n"):
        monkeypatch.setenv(setting.name, form.format(typed))
        assert setting.read() == value


@pytest.mark.parametrize(("setting", "typed"), MEANINGLESS, ids=name_of)
def test_a_value_that_makes_no_sense_is_named_and_ignored(monkeypatch, setting, typed):
    monkeypatch.setenv(setting.name, typed)
    with pytest.warns(RuntimeWarning, match=re.escape(f"{setting.name}={typed!r} is ignored: use {setting.expected}")):
        assert setting.read() == setting.default


@pytest.mark.parametrize(("typed", "mib"), [("", 64), ("8", 8)])
def test_the_scratch_limit_is_in_mib(monkeypatch, typed, mib):
    monkeypatch.setenv(SCRATCH_MB.name, typed)
    assert scratch.scratch_bytes.__wrapped__() == mib << 20


def test_no_other_module_reads_the_environment():
    sources = Path(ck.__file__).parent.rglob("*.py")
    reading = re.compile(r"\bos\.(environ|getenv)\b(?!\[\S+\] = )")
    readers = [path for path in sources if reading.search(path.read_text("utf-8"))]
    assert readers == [Path(settings.__file__)]
