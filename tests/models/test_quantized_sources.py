"""The converter on files that are quantized already: FP8, the registered formats and GGUF."""

import json
import struct
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file
from support.weights import cases, relative_error

import comfy_kitchen as ck
from comfy_kitchen.cli import main
from comfy_kitchen.models import CheckpointError, gguf_file
from comfy_kitchen.models.formats import find_format, format_names

TAKEN, KEPT = "blocks.1.fc", "final"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(config):
    return torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)


def loaded(path, name, shape=(128, 256)):
    layer = torch.nn.Linear(*shape[::-1], bias=False)
    ck.load_model(layer, path, prefix=f"{name}.")
    return layer


def in_fp8(kind, layers=(TAKEN, KEPT)):
    """The tensors of a file, its metadata, and each layer's values."""
    tensors, values, config = {}, {}, {"format": "float8_e4m3fn"}
    for layer in layers:
        tensors[f"{layer}.weight"] = codes = torch.randn(128, 256).to(torch.float8_e4m3fn)
        values[layer] = codes.float() * (1 if kind == "cast" else 0.3)
        if kind != "cast":
            names = ("scale_weight", "scale_input") if kind == "scaled_fp8" else ("weight_scale", "input_scale")
            tensors |= {f"{layer}.{names[0]}": torch.tensor(0.3), f"{layer}.{names[1]}": torch.tensor(0.25)}
        if kind == "comfy_quant":
            tensors[f"{layer}.comfy_quant"] = text(config)
    if kind == "scaled_fp8":
        tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    described = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, config)})}
    return tensors, {"note": "mine"} | (described if kind == "metadata" else {}), values


KINDS = ["cast", "scaled_fp8", "comfy_quant", "metadata"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_fp8_file_gives_what_its_values_give(kind, capsys):
    tensors, metadata, values = in_fp8(kind)
    save_file(tensors, "fp8", metadata)
    save_file({f"{TAKEN}.weight": values[TAKEN], f"{KEPT}.weight": values[KEPT].bfloat16()}, "float")
    assert main(["quantize", "fp8", "got", "--format", "int8", "--device", "cpu"]) == 0
    assert "The source was already quantized: 2 layers in float8_e4m3fn" in capsys.readouterr().out
    ck.quantize_checkpoint("float", "wanted", "int8", device="cpu")
    assert save(load_file("got")) == save(load_file("wanted"))
    with safe_open("got", "pt") as file:
        assert file.metadata() == {"note": "mine"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"format": "fp8"}, {"fit": "0.11MB"}])
def test_fp8_is_not_rounded_again_and_keeps_its_calibration(kind, options):
    tensors, metadata, values = in_fp8(kind)
    save_file(tensors, "fp8", metadata)
    report = next(item for item in ck.quantize_checkpoint("fp8", "got", **options) if item.name == TAKEN)
    assert (report.error, report.format, report.source_format) == (0, "float8_e4m3fn", "float8_e4m3fn")
    assert torch.equal(loaded("got", TAKEN).weight.dequantize(), values[TAKEN])
    assert load_file("got").get(f"{TAKEN}.input_scale") == (None if kind == "cast" else 0.25)


@pytest.mark.parametrize("kind", KINDS)
def test_the_fp8_text_encoder_of_an_all_in_one_file_stays_in_fp8(kind, tmp_path, capsys):
    encoder = "text_encoders.t5.block.0.fc"
    tensors, metadata, values = in_fp8(kind, (TAKEN, encoder))
    save_file(tensors, "fp8", metadata)
    main(["quantize", "fp8", "got", "--format", "nvfp4", "--dry-run", "--json"])
    ck.quantize_checkpoint("fp8", "got", "nvfp4")
    assert json.loads(capsys.readouterr().out)["bytes_after"] == (tmp_path / "got").stat().st_size
    assert load_file("got")[f"{encoder}.weight"].dtype == torch.float8_e4m3fn
    assert torch.equal(loaded("got", encoder).weight + 0, values[encoder])


@pytest.mark.parametrize("name", cases(*format_names()))
def test_each_of_our_formats_is_read(name):
    save_file({f"{layer}.weight": torch.randn(128, 256) for layer in (TAKEN, KEPT)}, "float")
    ck.quantize_checkpoint("float", "first", name, include=[TAKEN, KEPT])
    other = "fp8" if name == "int8" else "int8"
    reports = {report.name: report for report in ck.quantize_checkpoint("first", "second", other, device="cpu")}
    assert (reports[TAKEN].shape, reports[TAKEN].source_format) == ((128, 256), find_format(name).format.name)
    error = relative_error(loaded("second", TAKEN).weight.dequantize(), loaded("first", TAKEN).weight.dequantize())
    assert 0 < error == pytest.approx(reports[TAKEN].error, 1e-3)
    assert error < 0.03
    assert torch.equal(load_file("second")[f"{KEPT}.weight"], loaded("first", KEPT).weight.dequantize().bfloat16())
    ck.quantize_checkpoint("first", "same", name, include=[TAKEN, KEPT])
    assert save(load_file("same")) == save(load_file("first"))


def calibrated(config):
    fields = {"scale": (4, 128), "zeros": (4, 128)}
    if config["format"] == "svdquant_w4a4":
        fields = {"scale": (4, 128), "proj_down": (256, 16), "proj_up": (128, 16), "smooth_factor": (256,)}
    tensors = {f"{TAKEN}.weight_{name}": (torch.rand(shape) + 0.5).bfloat16() for name, shape in fields.items()}
    codes = torch.randint(-128, 128, (128, 128), dtype=torch.int8)
    return tensors | {f"{TAKEN}.weight": codes, f"{TAKEN}.comfy_quant": text(config)}


@pytest.mark.parametrize("name", ["awq_w4a16", "svdquant_w4a4"])
def test_calibrated_formats_are_read_and_their_smoothing_goes_into_the_weight(name):
    smoothing = torch.rand(256) + 0.5
    save_file(calibrated({"format": name}) | {f"{TAKEN}.pre_quant_scale": smoothing}, "first")
    ck.quantize_checkpoint("first", "second", "int8")
    assert f"{TAKEN}.pre_quant_scale" not in load_file("second")
    wanted = loaded("first", TAKEN).weight.dequantize() * smoothing
    assert relative_error(loaded("second", TAKEN).weight.dequantize(), wanted) < 0.02


def test_what_cannot_be_decoded_is_refused():
    unmarked = {key: part for key, part in in_fp8("scaled_fp8")[0].items() if key != "scaled_fp8"}
    for words, tensors in [
        ("scale_weight.*cannot be read", unmarked),
        ("is 'int7'", calibrated({"format": "int7"})),
        ("bias that is made for quantized inputs", calibrated({"format": "svdquant_w4a4", "act_unsigned": True})),
        ("shape that its codes do not have", calibrated({"format": "awq_w4a16", "orig_shape": [2**40, 2**40]})),
        ("does not fit", calibrated({"format": "nvfp4"})),
    ]:
        save_file(tensors, "bad")
        with pytest.raises(CheckpointError, match=words):
            ck.quantize_checkpoint("bad", "out", "int8")


def test_a_file_of_nunchaku_is_named_as_such():
    save_file({f"{TAKEN}.{name}": torch.ones(8, 8) for name in ("qweight", "wscales", "lora_down", "smooth")}, "svdq")
    with pytest.raises(CheckpointError, match="a file of Nunchaku"):
        ck.quantize_checkpoint("svdq", "out", "int8")
    with pytest.raises(CheckpointError, match="a file of Nunchaku"):
        loaded("svdq", TAKEN)


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


def write_gguf(gguf, tensors, shapes=(), **options):
    """`tensors` has, for each name, a type and the array that is stored."""
    writer = gguf.GGUFWriter("in.gguf", "flux", **options)
    writer.add_string("config", "{}")
    for name, shape in dict(shapes).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks(gguf, kind, rows):
    """The package cannot make K-quants. Bytes below 0x30 are codes with finite scales in any type."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return torch.randint(0x30, (rows, 256 // values * size), dtype=torch.uint8).numpy()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "BF16"])
def test_a_gguf_file_gives_what_its_values_give(gguf, kind, monkeypatch):
    monkeypatch.setattr(gguf_file, "CPU_BLOCK", 7 * 256)
    shapes = {"blocks.1.wide.weight": [128, 320], "patch.weight": [8, 16, 1, 2, 2]}
    rows = {f"{TAKEN}.weight": 128, "blocks.1.wide.weight": 160, "patch.weight": 2}
    packed = {name: (kind, blocks(gguf, kind, count)) for name, count in rows.items()}
    plain = {f"{TAKEN}.bias": torch.randn(128), "norm.scale": torch.randn(3).half(), "x_pad_token": torch.randn(1, 5)}
    floats = {name: (f"F{8 * value.itemsize}", value.flatten().numpy()) for name, value in plain.items()}
    write_gguf(gguf, packed | floats, shapes)
    values = {
        name: torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind])).view(shapes.get(name, (-1, 256)))
        for name, (_, data) in packed.items()
    }
    in_16_bits = {name: value.bfloat16() for name, value in values.items() if kind == "BF16" or "patch" in name}
    save_file(values | in_16_bits | plain, "float")
    reports = ck.quantize_checkpoint("in.gguf", "got", "int8")
    ck.quantize_checkpoint("float", "wanted", "int8")
    assert save(load_file("got")) == save(load_file("wanted"))
    assert {report.source_format for report in reports} == {None if kind == "BF16" else f"GGUF {kind}"}
    assert [report.bytes_before for report in reports] == [data.nbytes for _, data in packed.values()]
    with safe_open("got", "pt") as file:
        assert file.metadata() == {"config": "{}"}


def test_a_bad_gguf_file_is_explained(gguf, tmp_path, monkeypatch):
    def refused(words):
        with pytest.raises(CheckpointError, match=words):
            ck.quantize_checkpoint("in.gguf", "out", "int8")

    weight = "Q4_K", blocks(gguf, "Q4_K", 128)
    write_gguf(gguf, {"blk.0.attn_q.weight": weight})
    refused("llama.cpp's key names")
    write_gguf(gguf, {f"{TAKEN}.weight": weight}, {f"{TAKEN}.weight": [128, 128]})
    refused(r"the shape \[128, 128\]")
    path, length = tmp_path / "in.gguf", struct.pack("<Qi", 2, 128)
    path.write_bytes(path.read_bytes().replace(length, struct.pack("<Qi", 2**40, 128), 1))
    refused("damaged.*an array of 1,099,511,627,776 values")
    write_gguf(gguf, {f"{TAKEN}.weight": ("Q8_K", blocks(gguf, "Q8_K", 128))})
    refused("Q8_K, which the gguf package cannot decode")
    write_gguf(gguf, {f"{TAKEN}.weight": weight}, endianess=gguf.GGUFEndian.BIG)
    refused("byte order")
    write_gguf(gguf, {f"{TAKEN}.weight": weight})
    whole = path.read_bytes()
    for length in (*range(4, 200, 3), len(whole) - 1):
        path.write_bytes(whole[:length])
        refused("truncated")
    monkeypatch.setitem(sys.modules, "gguf", None)
    refused(r"comfy-kitchen\[gguf\]")
    assert [path.name for path in tmp_path.iterdir()] == ["in.gguf"]
