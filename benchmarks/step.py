"""Time a sampler step of real ComfyUI, with whichever comfy_kitchen is importable.

    PYTHONPATH=build/upstream python benchmarks/step.py build/comfyui upstream.json
    python benchmarks/step.py build/comfyui ours.json [--node <a custom node's folder>]

`make build/comfyui` fetches ComfyUI. Models have random weights and their real size (Wan 14B: 4 of its 40 blocks); the
linear layers of their blocks are quantized. With --node, the model passes through that folder's node
"KitchenAccelerate" with its default inputs. A row's "error" is against bfloat16 with no options.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import itertools
import json
import re
import statistics
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("comfyui")
parser.add_argument("output", type=Path)
parser.add_argument("--models", default="flux,qwen,zimage,wan")
parser.add_argument("--formats", default="int8,fp8", help="bf16 always runs first")
parser.add_argument("--node", type=Path)
parser.add_argument("--attention", choices=["kitchen", "sage"], help="through ComfyUI's override, as its flags do")
parser.add_argument(
    "--memory",
    choices=["resident", "offloaded", "dynamic"],
    default="resident",
    help="offloaded: --novram; dynamic: DynamicVRAM, ComfyUI's default. Both take a quarter of the blocks",
)
parser.add_argument("--lora", action="store_true", help="apply a LoRA of rank 32 first")
parser.add_argument("--carried", action="store_true", help="with --lora, through our LoRA loader and not ComfyUI's")
parser.add_argument("--flags", default="", help="for ComfyUI, such as --flags=--enable-triton-backend")
parser.add_argument("--profile", action="store_true", help="print the kernels of a step")
parser.add_argument("--tiny", action="store_true", help="two blocks and a small latent, to try the script on a CPU")
args = parser.parse_args()

sys.path.insert(0, args.comfyui)
if args.memory == "dynamic":
    importlib.import_module("comfy_aimdo.control").init()  # before torch, as ComfyUI's main.py does

import torch
from torch import Tensor
from transformers import CLIPTokenizer  # noqa: F401  It looks for torchvision, so it goes before the stand-ins.

# ComfyUI imports these for models that are not run here.
for package, parts in {
    "torchvision": ["transforms", "transforms.functional", "ops", "models"],
    "torchaudio": ["transforms", "functional"],
    "av": [],
}.items():
    if importlib.util.find_spec(package) is None:
        sys.modules.update(
            {name: MagicMock(__spec__=MagicMock()) for name in (package, *(f"{package}.{p}" for p in parts))}
        )

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLAGS = (
    {"resident": ["--gpu-only"], "offloaded": ["--novram"], "dynamic": []}[args.memory]
    if DEVICE == "cuda"
    else ["--cpu"]
)
sys.argv = ["main.py", "--use-pytorch-cross-attention", *FLAGS, *args.flags.split()]
importlib.import_module("comfy.options").enable_args_parsing()

import comfy.model_management as memory
import comfy.model_prefetch
import comfy.sample
import comfy.sd
import comfy_aimdo.model_vbar
from measuring import now, save

import comfy_kitchen as ck

if args.memory == "dynamic":
    assert comfy_aimdo.control.init_devices([(0, 0)]), "DynamicVRAM did not start"
    comfy_aimdo.control.set_log_warning()
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic


def depth(blocks: int) -> int:
    return 2 if args.tiny else blocks if args.memory == "resident" else max(2, blocks // 4)


# class, its arguments, latent, text tokens and their width
MODELS = {
    "flux": (
        "flux.model.Flux",
        {
            "in_channels": 16,
            "out_channels": 16,
            "vec_in_dim": 768,
            "context_in_dim": 4096,
            "hidden_size": 256 if args.tiny else 3072,
            "mlp_ratio": 4.0,
            "num_heads": 2 if args.tiny else 24,
            "depth": depth(19),
            "depth_single_blocks": depth(38),
            "axes_dim": [16, 56, 56],
            "theta": 10000,
            "patch_size": 2,
            "qkv_bias": True,
            "guidance_embed": True,
            "txt_ids_dims": [],
        },
        (1, 16, 128, 128),
        512,
        4096,
    ),
    "qwen": (
        "qwen_image.model.QwenImageTransformer2DModel",
        {"num_layers": depth(60)},
        (1, 16, 1, 128, 128),
        117,
        3584,
    ),
    "zimage": (
        "lumina.model.NextDiT",
        {
            "patch_size": 2,
            "in_channels": 16,
            "dim": 3840,
            "cap_feat_dim": 2560,
            "n_layers": depth(30),
            "qk_norm": True,
            "n_heads": 30,
            "n_kv_heads": 30,
            "axes_dims": [32, 48, 48],
            "axes_lens": [1536, 512, 512],
            "rope_theta": 256.0,
            "z_image_modulation": True,
            "time_scale": 1000.0,
            "pad_tokens_multiple": 32,
            "ffn_dim_multiplier": 8 / 3,
        },
        (1, 16, 128, 128),
        93,
        2560,
    ),
    "wan": (
        "wan.model.WanModel",
        {
            "dim": 256 if args.tiny else 5120,
            "ffn_dim": 512 if args.tiny else 13824,
            "num_heads": 2 if args.tiny else 40,
            "num_layers": depth(4),
        },
        (1, 16, 21, 60, 104),
        512,
        4096,
    ),
}
# layout, its options, and the layer's entry in a checkpoint
FORMATS = {
    "int8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True},
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
    ),
    "fp8": ("TensorCoreFP8E4M3Layout", {"scale": "recalculate"}, {"format": "float8_e4m3fn"}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
}
IN_BLOCK = re.compile(r"^(\w*blocks|layers|\w+_refiner)\.\d+\..*\.weight$")


def randn(name: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode())))


def load(name: str, form: str) -> Any:
    module, _, cls = MODELS[name][0].rpartition(".")
    comfy.memory_management.aimdo_enabled = False  # with it, layers have no weights until they are loaded
    shapes = getattr(importlib.import_module(f"comfy.ldm.{module}"), cls)(
        **MODELS[name][1], dtype=torch.bfloat16, device="meta", operations=comfy.ops.disable_weight_init
    ).state_dict()
    comfy.memory_management.aimdo_enabled = args.memory == "dynamic"
    weights, lora = {}, {}
    for key, shape in ((key, tensor.shape) for key, tensor in shapes.items()):
        is_matrix, modulates = len(shape) > 1 and key.endswith("weight"), re.search("mod|time_projection", key.lower())
        values = randn(key, *shape) * (shape[1:].numel() ** -0.5 * (0.2 if modulates else 1) if is_matrix else 0.05)
        tensors = {key: (values + (not is_matrix and key.endswith(("weight", "scale")))).bfloat16()}
        if len(shape) == 2 and IN_BLOCK.match(key):
            if form != "bf16":
                layout, options, entry = FORMATS[form]
                tensors = ck.tensor.QuantizedTensor.from_float(tensors[key], layout, **options).state_dict(key)
                weights[key[:-6] + "comfy_quant"] = torch.tensor(list(json.dumps(entry).encode()), dtype=torch.uint8)
            if args.lora and not modulates:
                lora[f"diffusion_model.{key[:-6]}lora_up.weight"] = (
                    randn(f"up {key}", shape[0], 32).cpu() * 0.1 / 32**0.5
                )
                lora[f"diffusion_model.{key[:-6]}lora_down.weight"] = (
                    randn(f"down {key}", 32, shape[1]).cpu() / shape[1] ** 0.5
                )
        weights |= {key: tensor.to(DEVICE if args.memory == "resident" else "cpu") for key, tensor in tensors.items()}
    model = comfy.sd.load_diffusion_model_state_dict(weights, metadata={})
    if lora and args.carried:
        return importlib.import_module("comfy_kitchen.integrations.comfyui.lora").with_lora(model, lora, 1.0)
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0] if lora else model


def other_attention(
    stock: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **options: Any,
) -> Tensor:
    if mask is not None or options.get("low_precision_attention") is False:
        return stock(
            q, k, v, heads, mask=mask, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape, **options
        )
    if not skip_reshape:
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    out = (
        ck.int8_attention(q, k, v)
        if args.attention == "kitchen"
        else importlib.import_module("sageattention").sageattn(q, k, v)
    )
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def with_options(model: Any) -> Any:
    if args.attention:
        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = other_attention
    if args.node:
        if "kitchen_node" not in sys.modules:
            spec = importlib.util.spec_from_file_location("kitchen_node", args.node / "__init__.py")
            sys.modules["kitchen_node"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["kitchen_node"])
        node = sys.modules["kitchen_node"].NODE_CLASS_MAPPINGS["KitchenAccelerate"]
        inputs = node.INPUT_TYPES()["required"].items()
        defaults = {name: options["default"] for name, (_, options) in (i for i in inputs if i[0] != "model")}
        model = getattr(node(), node.FUNCTION)(model=model, **defaults)[0]
    return model


def sample(
    model: Any, name: str, steps: int, more_tokens: int = 0, on_step: Callable[[int], object] = lambda step: None
) -> tuple[Tensor, list[float]]:
    """The result, and the seconds of each step."""
    shape, tokens, width = MODELS[name][2:]
    shape = (*shape[:2], *(min(extent, 6) for extent in shape[2:])) if args.tiny else shape
    text = [[randn("text", 1, tokens + more_tokens, width).cpu(), {"pooled_output": randn("pooled", 1, 768).cpu()}]]
    noise, marks = randn("noise", *shape).cpu(), [now()]
    out = comfy.sample.sample(
        model,
        noise,
        steps,
        1.0,
        "euler",
        "simple",
        text,
        text,
        torch.zeros(shape),
        seed=1,
        disable_pbar=True,
        callback=lambda step, *_: (marks.append(now()), on_step(step)),
    )
    if args.memory == "dynamic":  # as ComfyUI does after each node
        memory.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
    return out.float().cpu(), [end - start for start, end in itertools.pairwise(marks)]


def print_kernels(model: Any, name: str) -> None:
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    sample(model, name, 2, on_step=lambda step: profiler.stop() if step else profiler.start())
    rows = sorted(((e.self_device_time_total / 1e3, e.count, e.key) for e in profiler.key_averages()), reverse=True)
    print(f"    {sum(row[0] for row in rows):.1f} ms in kernels")
    for ms, count, kernel in rows[:14]:
        print(f"    {ms:7.2f} ms {count:5} x {re.sub(r'void |at::native::|.anonymous namespace.::', '', kernel)[:110]}")


def measure(name: str, form: str, truth: dict) -> dict:
    model = load(name, form)
    if form == "bf16":
        truth[name] = sample(model, name, 5)[0]
    model = with_options(model)
    memory.load_models_gpu([model])
    held = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    first = sample(model, name, 2)[1]
    out, seconds = sample(model, name, 5)
    step = statistics.median(seconds[1:])
    row = {
        "ms": step * 1e3,
        "error": float((out - truth[name]).norm() / truth[name].norm()),
        "working_mib": (torch.cuda.max_memory_allocated() - held) / 2**20 if DEVICE == "cuda" else 0,
        "warm_up_s": sum(first) - 2 * step,
        "new_prompt_s": sum(sample(model, name, 2, more_tokens=37)[1]) - 2 * step,
    }
    print(f"{name}/{form:8}" + "".join(f"  {key} {value:.4g}" for key, value in row.items()), flush=True)
    if args.profile:
        print_kernels(model, name)
    return row


def main() -> None:
    rows, truth = {}, {}
    for name in args.models.split(","):
        for form in ["bf16", *filter(None, args.formats.split(","))]:
            try:
                with torch.inference_mode():
                    rows[f"{name}/{form}"] = measure(name, form, truth)
            except Exception:
                print(f"{name}/{form} failed:", traceback.format_exc(limit=-4))
            gc.collect()
            memory.cleanup_models()
            memory.soft_empty_cache()
    options = {
        "memory": args.memory,
        "lora": args.lora,
        "carried": args.carried,
        "attention": args.attention,
        "flags": args.flags,
    }
    save(args.output, options=options | {"node": bool(args.node), "tiny": args.tiny}, rows=rows)


if __name__ == "__main__":
    main()
