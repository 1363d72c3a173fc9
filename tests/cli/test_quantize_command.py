"""`comfy-kitchen quantize`, with the safetensors library on the other side of each file."""

import json
import math
import os
import signal
import struct
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file
from support.weights import as_bytes, cases, relative_error

import comfy_kitchen as ck
from comfy_kitchen.cli import main
from comfy_kitchen.models import formats, layers, writer

posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")
METADATA = {"format": "pt", "note": 'café "quoted"\n'}
LINEARS = ["blocks.1.attn.qkv", "blocks.1.norm1.linear", "blocks.10.mlp.fc"]
# short name: the file's JSON, and each tensor of a 128 x 256 layer, as ComfyUI expects them
ROTATED = {"convrot_groupsize": 256}
FLOAT_INPUTS = {"full_precision_matrix_mult": True}
W_A8 = {"_s_rel": ("F8_E4M3", [128, 16]), "_s_channel": ("F32", [128])}
STORED = {
    "int8": (
        {"format": "int8_tensorwise", "convrot": True, **ROTATED},
        {"": ("I8", [128, 256]), "_scale": ("F32", [128, 1])},
    ),
    "fp8": ({"format": "float8_e4m3fn", **FLOAT_INPUTS}, {"": ("F8_E4M3", [128, 256]), "_scale": ("F32", [])}),
    "fp8_e5m2": ({"format": "float8_e5m2", **FLOAT_INPUTS}, {"": ("F8_E5M2", [128, 256]), "_scale": ("F32", [])}),
    "mxfp8": ({"format": "mxfp8"}, {"": ("F8_E4M3", [128, 256]), "_scale": ("U8", [128, 8])}),
    "nvfp4": ({"format": "nvfp4"}, {"": ("U8", [128, 128]), "_scale": ("F8_E4M3", [128, 16]), "_scale_2": ("F32", [])}),
    "w4a4": (
        {"format": "convrot_w4a4", "linear_dtype": "int4", **ROTATED},
        {"": ("I8", [128, 128]), "_scale": ("F32", [128])},
    ),
    **{
        f"w{bits}a8": (
            {"format": "asym_w4a8_int8" if bits == 4 else f"w{bits}a8_int8", "group_size": 16, **ROTATED},
            {"": ("I8", [128, 32 * bits]), **W_A8, **({"_codebook": ("F32", [2**bits])} if bits < 5 else {})},
        )
        for bits in (3, 4, 5, 6)
    },
}


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    """Those of in.safetensors, in the current folder."""
    shapes = dict.fromkeys(LINEARS, (128, 256)) | {"token_embedding": (300, 128), "blocks.1.norm2": (129,)}
    shapes |= {"patch": (8, 4, 2, 2), "final.linear": (64, 256), "vae.attn.to_q": (128, 128)}
    found = {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    found |= {"blocks.1.attn.qkv.bias": torch.randn(128), "mask": torch.ones(3).bool(), "none": torch.ones(0, 4)}
    found |= {"step": torch.tensor(7), "positions": torch.randn(256, 256).double()}
    monkeypatch.chdir(tmp_path)
    save_file(found, "in.safetensors", METADATA)
    return found


@pytest.fixture
def run(capsys):
    def call(*options, source="in.safetensors", target="out.safetensors", format="int8"):
        status = main(["quantize", source, target, "--format", format, "--json", *options])
        return status, json.loads(capsys.readouterr().out)

    return call


def quantized_in(report):
    return sorted(layer["name"] for layer in report["layers"] if not layer["skipped"])


def test_every_format_has_its_expectation():
    assert STORED.keys() == set(formats.format_names())


@pytest.mark.parametrize("name", cases(*STORED))
def test_the_file_is_what_comfyui_reads(tensors, run, name):
    status, report = run(format=name)
    assert (status, quantized_in(report), report["bytes_after"]) == (0, LINEARS, os.path.getsize("out.safetensors"))
    (config, parts), kept = STORED[name], tensors.keys() - {f"{layer}.weight" for layer in LINEARS}
    with safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == METADATA
        ends = [".comfy_quant", *(f".weight{suffix}" for suffix in parts)]
        assert set(file.keys()) == kept | {layer + end for layer in LINEARS for end in ends}
        for key in kept:
            torch.testing.assert_close(file.get_tensor(key), tensors[key], rtol=0, atol=0)
        assert json.loads(bytes(file.get_tensor(f"{LINEARS[0]}.comfy_quant").tolist())) == config
        slices = {suffix: file.get_slice(f"{LINEARS[0]}.weight{suffix}") for suffix in parts}
        assert {suffix: (part.get_dtype(), part.get_shape()) for suffix, part in slices.items()} == parts
    layer = torch.nn.Linear(256, 128, dtype=torch.bfloat16)
    ck.load_model(layer, "out.safetensors", prefix=f"{LINEARS[0]}.")
    reported = next(item["error"] for item in report["layers"] if item["name"] == LINEARS[0])
    # NVFP4 dequantizes with other roundings on a GPU, where the command measured.
    dequantized = layer.weight.to("cuda" if torch.cuda.is_available() else "cpu").dequantize().cpu()
    assert 0 < reported == pytest.approx(relative_error(dequantized, tensors[f"{LINEARS[0]}.weight"]), 1e-4)
    assert reported < 0.2


def test_the_table_says_why_and_progress_is_shown(tensors, capsys):
    save_file(tensors | {"blocks.2.odd\x1b[2J.weight": torch.randn(128, 130)}, "in.safetensors")
    assert main(["quantize", "in.safetensors", "out.safetensors", "--format", " W4-A8 "]) == 0
    table, progress = capsys.readouterr()
    for words in [
        "an embedding",
        "a norm",
        "a convolution",
        "too small",
        "not part of",
        "130 inputs are no multiple of 16",
    ]:
        assert words in table
    assert "odd\\x1b[2J" in table
    assert "out.safetensors: 3 layers in asym_w4a8_int8" in table
    assert progress.splitlines()[-1].startswith("100%")


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        (["--exclude", "blocks.1"], LINEARS[2:]),
        (["--exclude", "QKV, 'mlp.*'"], LINEARS[1:2]),
        (["--include", "blocks.*", "--exclude", "fc.weight", "--exclude", "norm?"], LINEARS[:1]),
        (["--include", "token_embedding", "final.linear.weight"], ["final.linear", "token_embedding"]),
        (["--include", "*"], LINEARS),
        (["--include", "VAE.*", "*embed*"], ["token_embedding", "vae.attn.to_q"]),
        (["--min-size", "64", "--include", "*"], [*LINEARS, "final.linear"]),
        (["--min-size", "64"], LINEARS),
    ],
)
def test_choosing_layers(tensors, run, options, chosen):
    assert quantized_in(run(*options)[1]) == chosen


@pytest.mark.parametrize("limit", ["0.02", "2%", " 2,0 %"])
def test_layers_that_would_suffer_stay_as_they_are(tensors, run, limit):
    hurt = {"blocks.2.outlier.weight": torch.randn(128, 2001), "blocks.2.broken.weight": torch.randn(128, 128)}
    hurt["blocks.2.outlier.weight"][:, 0], hurt["blocks.2.broken.weight"][5, 5] = 30, math.inf
    save_file(tensors | hurt | {"blocks.2.zeros.weight": torch.zeros(128, 128)}, "in.safetensors")
    report = run("--max-error", limit)[1]
    assert quantized_in(report) == [*LINEARS, "blocks.2.zeros"]
    assert {"it would lose more than 2%", "it has NaN or infinity"} < {layer["skipped"] for layer in report["layers"]}
    assert all(torch.equal(load_file("out.safetensors")[key], value) for key, value in hurt.items())


@pytest.mark.parametrize("name", cases(*STORED))
def test_a_dry_run_reads_no_values_and_foretells_the_report(tensors, run, monkeypatch, name):
    with monkeypatch.context() as patch:
        for method in ("tensor", "chunks"):
            patch.delattr(ck.models.reader.Checkpoint, method)
        status, planned = run("--dry-run", format=name)
        reports = ck.quantize_checkpoint("in.safetensors", "out.safetensors", name, dry_run=True)
    assert (status, os.listdir()) == (0, ["in.safetensors"])
    assert [(item.name, item.bytes_after, item.skipped) for item in reports] == [
        (item["name"], item["bytes_after"], item["skipped"]) for item in planned["layers"]
    ]
    done = run(format=name)[1]
    assert planned == done | {"dry_run": True, "layers": [layer | {"error": None} for layer in done["layers"]]}


def test_fp8_inputs_are_a_choice(tensors, run):
    run("--fp8-inputs", format="fp8")
    config = json.loads(bytes(load_file("out.safetensors")[f"{LINEARS[0]}.comfy_quant"].tolist()))
    assert config == {"format": "float8_e4m3fn"}


def test_quantizing_nothing_is_an_error(tensors, run):
    status, report = run("--max-error", "0.0001")
    assert (status, os.listdir(), "--include" in report["error"]) == (2, ["in.safetensors"], True)
    save_file({"fc.weight": torch.randn(128, 128)}, "in.safetensors")
    assert "1 are skipped: not in a repeated block. " in run()[1]["error"]
    assert quantized_in(run("--include", "fc")[1]) == ["fc"]


@pytest.mark.parametrize(
    ("key", "words", "folder_status"),
    [
        ("blocks.0.q.lora_down.weight", "a LoRA", 2),
        ("lora_unet_blocks_0_q.hada_w1_a", "a LoRA", 2),
        ("text_model.encoder.layers.0.mlp.fc1.weight", "a CLIP", 2),
        ("controlnet_blocks.0.weight", "a ControlNet", 0),
        ("decoder.conv_in.weight", "a VAE", 0),
        ("noise_refiner.0.attention.norm_k.weight", "a model with diffusers' key names", 0),
    ],
)
def test_what_comfyui_loads_without_scales_is_refused(tensors, run, tmp_path, key, words, folder_status):
    save_file(tensors | {key: torch.randn(128, 128)}, "in.safetensors")
    status, report = run()
    assert (status, os.listdir()) == (2, ["in.safetensors"])
    assert report["error"].startswith(f"in.safetensors is {words}")
    status, report = run(source=".")
    assert (status, report.get("for_comfyui", False)) == (folder_status, False)


def write_shards(folder, tensors, encoding="utf-8"):
    places = {key: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, key in enumerate(tensors)}
    folder.mkdir()
    for file in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == file}, folder / file, METADATA)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places}, indent=1), encoding, newline="\r\n"
    )


@pytest.mark.parametrize(
    ("source", "encoding"), [('"my shards"', "utf-8-sig"), ("my shards/model.safetensors.index.json", "utf-16")]
)
def test_shards_give_what_one_file_gives(tensors, run, tmp_path, source, encoding):
    write_shards(tmp_path / "my shards", tensors, encoding)
    assert (run()[0], run(source=source, target="joined.safetensors")[0]) == (0, 0)
    assert save(load_file("joined.safetensors")) == save(load_file("out.safetensors"))


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ("{", "not valid JSON"),
        ('{"hidden_size": 4}', "no weight_map"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "missing: 'gone.safetensors'"),
        ('{"weight_map": {"a": "../in.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "lacks 'a'"),
    ],
)
def test_a_bad_index_is_explained(tensors, run, tmp_path, index, words):
    write_shards(tmp_path / "shards", tensors)
    (tmp_path / "shards" / "model.safetensors.index.json").write_text(index)
    assert words in run(source="shards")[1]["error"]
    assert "one shard of several" in run(source="shards/model-00001-of-00002.safetensors")[1]["error"]


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
BAD_FILES = {
    "is empty": lambda good: b"",
    "truncated within its header": lambda good: good[:100],
    "truncated: it has": lambda good: good[:-1],
    "a zip archive": lambda good: b"PK\x03\x04" + bytes(100),
    "a GGUF file": lambda good: b"GGUF\x03\0\0\0{" + bytes(100),
    "a Git LFS pointer": lambda good: b"version https://git-lfs.github.com/spec/v1\n",
    "a web page": lambda good: b"<!DOCTYPE html><html>",
    "the limit is 100,000,000": lambda good: struct.pack("<Q", 2**62) + good[8:],
    "damaged header: Expecting": lambda good: with_header(b'{"a": '),
    "recursion": lambda good: with_header(b'{"a":' + b"[" * 10**6),
    "appears twice": lambda good: with_header(b'{"a": 1, "a": 2}'),
    "do not fit together": lambda good: with_header({"a": ENTRY | {"shape": [2**40, 2**40]}}, bytes(4)),
    "does not start where": lambda good: with_header({"a": ENTRY, "b": ENTRY}, bytes(4)),
    "No tensor is named weight": lambda good: with_header({"a": ENTRY}, bytes(4)),
    "already quantized, as 'a.qweight'": lambda good: with_header({"a.qweight": ENTRY}, bytes(4)),
    "already quantized, as 'a.weight'": lambda good: save({"a.weight": torch.ones(128, 128).char()}),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_explained_and_leaves_nothing(tensors, run, tmp_path, words):
    (tmp_path / "in.safetensors").write_bytes(BAD_FILES[words]((tmp_path / "in.safetensors").read_bytes()))
    status, report = run()
    assert (status, os.listdir()) == (2, ["in.safetensors"])
    assert report["error"].startswith("in.safetensors ")
    assert words in report["error"]


@pytest.mark.parametrize(
    ("options", "changes", "words"),
    [
        ([], {"format": "int7"}, "--format: 'int7' is unknown. There are fp8, fp8_e5m2, int8, "),
        ([], {"format": "AWQ"}, "needs calibration"),
        (["--exclude", "qk"], {}, "--exclude: 'qk' matches no layer. Did you mean '*qk*'?"),
        (["--include", ""], {}, "--include: is empty"),
        (["--max-error", "5"], {}, "--max-error: must be a share below 1"),
        (["--min-size", "999"], {}, "no layer to quantize. 4 are skipped: too small"),
        ([], {"source": "other.safetensors"}, "does not exist"),
        ([], {"target": "."}, "is a folder"),
        ([], {"target": "no/out.safetensors"}, "folder does not exist"),
        (["--force"], {"target": "./in.safetensors"}, "the input itself"),
    ],
)
def test_a_bad_option_is_named(tensors, run, options, changes, words):
    status, report = run(*options, **changes)
    assert (status, os.listdir()) == (2, ["in.safetensors"])
    assert words in report["error"]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_is_replaced_only_on_request(tensors, run, tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat("no links here"))
    target = tmp_path / "out.safetensors"
    with pytest.raises(FileExistsError):
        ck.quantize_checkpoint("in.safetensors", target, "fp8", progress=lambda *_: target.write_text("mine"))
    assert ("Pass --force" in run()[1]["error"], target.read_text()) == (True, "mine")
    assert (run("--force")[0], run(target="new.safetensors")[0]) == (0, 0)
    assert sorted(os.listdir()) == ["in.safetensors", "new.safetensors", "out.safetensors"]


STOPPED = """
import os, resource, signal, sys
from comfy_kitchen.cli import main, quantize
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
{}
sys.exit(main(["quantize", "in.safetensors", "out.safetensors", "--format", "int8", "--force"]))
"""


@posix_only
@pytest.mark.parametrize(
    ("trouble", "status"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))", 1),
        *(
            (f"quantize._Progress.__call__ = lambda *_: os.kill(os.getpid(), {number})", 128 + number)
            for number in map(int, (signal.SIGINT, signal.SIGTERM))
        ),
    ],
    ids=["no room", "interrupt", "terminate"],
)
def test_a_stop_midway_loses_nothing(tensors, python, tmp_path, trouble, status):
    (tmp_path / "out.safetensors").write_text("mine")
    done = python("-c", STOPPED.format(trouble))
    assert (done.returncode, "Traceback" in done.stderr, "Nothing was written" in done.stderr) == (
        status,
        False,
        status == 1,
    )
    assert (sorted(os.listdir()), (tmp_path / "out.safetensors").read_text()) == (
        ["in.safetensors", "out.safetensors"],
        "mine",
    )


PEAKS = """
import re, comfy_kitchen as ck
for name in ("warm", "small", "large"):
    ck.quantize_checkpoint(f"{name}.safetensors", f"{name}.out", "int8", device="cpu")
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@posix_only
def test_memory_does_not_grow_with_the_file(python, tmp_path):
    layer = torch.randn(2048, 4096, dtype=torch.bfloat16)
    for name, count, weight in (("warm", 1, layer[:128]), ("small", 2, layer), ("large", 20, layer)):
        with writer.writing(tmp_path / f"{name}.safetensors", 5000, {}, False) as file:
            for number in range(count):
                file.add(f"{number}.{'weight' if number % 2 == 0 else 'table'}", weight)
    done = python("-c", PEAKS)
    warm, small, large = (1024 * int(line) for line in done.stdout.split())
    assert max(small, large) - warm < 5 * layer.nbytes


def test_a_full_gpu_leaves_the_layer_to_the_cpu(tensors, monkeypatch):
    def attempt(weight, target, real=layers._attempt):
        if weight.is_meta:
            raise torch.OutOfMemoryError
        return real(weight, target)

    monkeypatch.setattr(layers, "_attempt", attempt)
    reports = ck.quantize_checkpoint("in.safetensors", "out.safetensors", "int8", device="meta")
    assert sorted(report.name for report in reports if not report.skipped) == LINEARS


@settings(max_examples=25)
@given(
    contents=st.dictionaries(
        st.text(max_size=20),
        st.tuples(
            st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64]),
            st.lists(st.integers(0, 9), max_size=3),
        ),
        max_size=8,
    )
)
def test_any_tensors_are_written_whole_and_aligned(tmp_path, contents):
    wanted = {
        name: torch.randint(99, shape).to(dtype).permute(list(range(len(shape)))[::-1])
        for name, (dtype, shape) in contents.items()
    }
    with writer.writing(
        tmp_path / "any", sum(writer.header_room(key, x.shape) for key, x in wanted.items()), METADATA, True
    ) as file:
        for name, tensor in wanted.items():
            file.add(name, tensor)
    ours, theirs = ck.models.reader.Checkpoint(tmp_path / "any"), load_file(tmp_path / "any")
    assert theirs.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert ours.entries[name].start % tensor.element_size() == 0
        assert all(torch.equal(found, tensor) for found in (theirs[name], ours.tensor(name)))


@pytest.mark.gpu
def test_the_gpu_writes_the_same_int8_as_the_cpu(tensors, run):
    save_file({"blocks.0.a.weight": torch.randn(256, 1001).bfloat16()}, "in.safetensors")
    assert (run()[0], run("--device", "cpu", target="cpu.safetensors")[0]) == (0, 0)
    on_gpu, on_cpu = load_file("out.safetensors"), load_file("cpu.safetensors")
    assert all(torch.equal(as_bytes(on_gpu[key]), as_bytes(on_cpu[key])) for key in on_cpu)
