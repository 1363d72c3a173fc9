"""Which kernel tier a card gets, and the settings that steer the linear layers."""

import pytest
import torch
from support import as_card

from comfy_kitchen.runtime import devices, scratch

H100 = "NVIDIA H100", 90, 90, True


@pytest.mark.parametrize(
    ("hardware", "assumed", "tier", "capability"),
    [
        (H100, "", "sm90", (9, 0)),
        (H100, "86", "mma", (8, 6)),
        (H100, "120", "mma", (9, 0)),
        (H100, "70", "simt", (7, 0)),
        (("NVIDIA H100", 90, 75, False), "", "mma", (9, 0)),
        (("NVIDIA H100", 90, 70, False), "86", "simt", (8, 6)),
        (("NVIDIA GeForce RTX 3090", 86, 86, True), "90", "mma", (8, 6)),
        (("NVIDIA GeForce RTX 5090", 120, 120, True), "", "mma", (12, 0)),
        (("NVIDIA GeForce RTX 2060", 75, 75, True), "", "mma", (7, 5)),
        (("Tesla T4", 75, 75, True), "", "mma", (7, 5)),
        (("NVIDIA GeForce GTX 1660 Ti", 75, 75, True), "", "simt", (7, 5)),
        (("NVIDIA T1000 8GB", 75, 75, True), "", "simt", (7, 5)),
        (("Tesla V100", 70, 70, True), "", "simt", (7, 0)),
    ],
)
def test_no_card_gets_more_than_it_has(monkeypatch, hardware, assumed, tier, capability):
    monkeypatch.setenv(devices.ARCH_OVERRIDE, assumed)
    assert devices.describe_nvidia(*hardware, 100)[:2] == (capability, tier)


@pytest.mark.parametrize("typed", ["86", " 8.6 ", "sm_86", "SM86", '"86"', "compute_86", "86\r\n"])
def test_the_architecture_as_people_type_it(monkeypatch, typed):
    monkeypatch.setenv(devices.ARCH_OVERRIDE, typed)
    assert devices.assumed_arch() == 86


@pytest.mark.parametrize("typed", ["ampere", "61", "8", "86;89"])
def test_what_is_no_architecture_is_named_and_ignored(monkeypatch, typed):
    monkeypatch.setenv(devices.ARCH_OVERRIDE, typed)
    with pytest.warns(RuntimeWarning, match=devices.ARCH_OVERRIDE):
        assert devices.assumed_arch() is None


@pytest.mark.parametrize(("typed", "mib"), [("", 64), ("16", 16), (" 256 MB", 256), ("'8MiB'", 8)])
def test_the_scratch_limit_as_people_type_it(monkeypatch, typed, mib):
    monkeypatch.setenv(scratch.SETTING, typed)
    assert scratch.scratch_bytes.__wrapped__() == mib << 20


@pytest.mark.parametrize("typed", ["0", "-1", "1.5", "2 GB", "lots"])
def test_what_is_no_scratch_limit_is_named_and_ignored(monkeypatch, typed):
    monkeypatch.setenv(scratch.SETTING, typed)
    with pytest.warns(RuntimeWarning, match=scratch.SETTING):
        assert scratch.scratch_bytes.__wrapped__() == 64 << 20


@pytest.mark.gpu
def test_the_driver_tells_which_code_runs():
    device = torch.device("cuda", 0)
    if torch.version.cuda:
        major, minor = torch.cuda.get_device_capability(device)
        assert 70 <= devices.card(device).compiled <= 10 * major + minor
        with as_card(70):
            assert devices.card(device).tier == "simt"
