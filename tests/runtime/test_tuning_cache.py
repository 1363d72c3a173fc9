"""The file of tuned choices, whatever has happened to it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfy_kitchen.runtime.settings import CACHE
from comfy_kitchen.runtime.tuning_cache import Choice, Problem, TuningCache

IDENTITY = {"card": "NVIDIA GeForce RTX 4090 / D, sm_89", "driver": "580.65", "comfy_kitchen": "1"}
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


def choice(m=4608, n=3072):
    return Choice(Problem("int8", m, n, 3072), "mma 64 64", {"mma 128 128": 9.5, "mma 64 64": 8.0})


def stored(folder, **changes):
    return list(TuningCache(folder, IDENTITY | changes).choices.values())


@pytest.fixture
def cache(tmp_path):
    made = TuningCache(tmp_path, IDENTITY)
    made.add(choice())
    return made


@given(st.integers(1, 10**6))
def test_a_bucket_is_a_little_above_its_rows_and_keeps_to_the_limits_of_the_gemv(m):
    bucket = choice(m).problem.bucket
    assert m <= bucket.m <= max(m + 7, 1.25 * m)
    assert bucket.bucket == bucket
    assert [m <= limit for limit in (8, 32)] == [bucket.m <= limit for limit in (8, 32)]


@pytest.mark.parametrize("fact", IDENTITY)
def test_a_choice_holds_for_one_card_driver_and_version(cache, tmp_path, fact):
    assert (stored(tmp_path), stored(tmp_path, **{fact: "other"})) == ([choice()], [])
    cache.path.replace(TuningCache(tmp_path, IDENTITY | {fact: "other"}).path)
    assert stored(tmp_path, **{fact: "other"}) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_read(cache, tmp_path, encoding):
    cache.path.write_text(cache.path.read_text(), encoding, newline="\r\n")
    assert stored(tmp_path) == [choice()]


@pytest.mark.parametrize(
    "damage", [b"", b"\0" * 99, b"\xff{", b'{"identity":', b"[]", b"null", b"{}", b"[" * 10**5], ids=len
)
def test_a_damaged_file_counts_as_empty_and_is_replaced(cache, tmp_path, damage):
    cache.path.write_bytes(damage)
    assert stored(tmp_path) == []
    TuningCache(tmp_path, IDENTITY).add(choice(77))
    assert stored(tmp_path) == [choice(77)]


@pytest.mark.parametrize("field", [None, *choice().as_json()])
@given(value=ANY_JSON)
def test_a_wrong_entry_costs_no_other(tmp_path, field, value):
    wrong = {**choice(n=64).as_json(), field: value} if field else value
    path = TuningCache(tmp_path, IDENTITY).path
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"identity": IDENTITY, "choices": [wrong, choice().as_json()]}))
    cache = TuningCache(tmp_path, IDENTITY)
    assert cache.choices[choice().problem.bucket] == choice()
    for entry in json.loads(json.dumps(cache.as_json(), allow_nan=False)):
        assert min(entry["m"], entry["n"], entry["k"]) > 0
        assert entry["launch"] in entry["microseconds"]


@pytest.mark.parametrize("blocked", ["folder", "file"])
def test_a_choice_that_cannot_be_written_stays_in_memory(tmp_path, blocked):
    path = TuningCache(tmp_path, IDENTITY).path
    path.parent.touch() if blocked == "folder" else path.mkdir(parents=True)
    cache = TuningCache(tmp_path, IDENTITY)
    with pytest.raises(OSError, match="tuning"):
        cache.add(choice())
    assert list(cache.choices.values()) == [choice()]
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_writer_keeps_what_another_has_stored_since(tmp_path):
    first, second = TuningCache(tmp_path, IDENTITY), TuningCache(tmp_path, IDENTITY)
    first.add(choice(77))
    second.add(choice(512))
    assert stored(tmp_path) == [choice(77), choice(512)]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to replace an open file, which callers allow for")
def test_no_reader_sees_half_a_file(cache, tmp_path):
    def write_and_read(n):
        TuningCache(tmp_path, IDENTITY).add(choice(n=n))
        return choice() in stored(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(1, 40)))
    assert list(cache.path.parent.iterdir()) == [cache.path]


def test_the_folder_as_people_type_it(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    for typed in (f'"{tmp_path / "My Cache"}" \r\n', "~/My Cache", "My Cache/", "$HOME/My Cache"):
        assert CACHE.interpret(typed) == (tmp_path / "My Cache", None)
    assert {CACHE.interpret(typed) for typed in ("off", " OFF", "0", "False", "None")} == {(None, None)}
    assert CACHE.interpret("On") == (tmp_path / "comfy-kitchen", None)
    assert CACHE.interpret("AUTO") == (CACHE.default, None)


def test_without_a_folder_choices_last_for_the_process():
    cache = TuningCache(None, IDENTITY)
    cache.add(choice())
    assert (cache.path, cache.as_json()) == (None, [choice().as_json()])
