"""What the engine's benchmarks share: the clock, the hardware, and models to time."""

import os
import platform
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import cdtrack_runner  # noqa: F401 - sets torch's environment, so it comes first

# isort: split
import click
import torch
import transformers

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.examples import Batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Family, kind, vocabulary, width, blocks, heads, the MLP's width, and further settings.
SHAPES: dict[str, tuple[Any, ...]] = {
    "pythia-70m": ("gpt_neox", "causal", 50304, 512, 6, 8, 2048, {}),
    "pythia-160m": ("gpt_neox", "causal", 50304, 768, 12, 12, 3072, {}),
    "pythia-410m": ("gpt_neox", "causal", 50304, 1024, 24, 16, 4096, {}),
    "olmo-1b": ("olmo", "causal", 50304, 2048, 16, 16, 8192, {}),
    "bert-base": ("bert", "masked", 30522, 768, 12, 12, 3072, {}),
    "eurobert-610m": ("eurobert", "masked", 128256, 1152, 26, 18, 4096, {"num_key_value_heads": 6}),
}


def random_model(name: str) -> tuple[Any, str]:
    """With the real model's shapes, and its kind. Nothing is downloaded."""
    family, kind, *sizes, settings = SHAPES[name]
    keys = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    config = transformers.AutoConfig.for_model(family, **dict(zip(keys, sizes, strict=True)), **settings)
    auto = transformers.AutoModelForCausalLM if kind == "causal" else transformers.AutoModelForMaskedLM
    torch.manual_seed(0)
    with DEVICE:
        return auto.from_config(config).eval().requires_grad_(False), kind


def random_batch(count: int, kind: str, tokens: int = 256, vocabulary: int = 30000) -> Batch:
    ids, rows = torch.randint(1000, vocabulary, (count, tokens)), torch.arange(count)
    position = torch.full_like(rows, tokens - 1) if kind == "causal" else torch.randint(tokens, (count,))
    return Batch(ids, torch.ones_like(ids), position, ids[:, 0], rows, rows, rows)


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    """The quickest of some calls."""
    times = []
    for _ in range(repeats):
        start = now()
        call()
        times.append(now() - start)
    return min(times)


@cache
def matmul_rate() -> float:
    """Float32 operations a second on large square matrices, by the quicker of torch's kernel and ours."""
    square = torch.randn((2048 if DEVICE.type == "cpu" else 8192,) * 2, device=DEVICE)
    products = (lambda: square @ square, lambda: kernels.linear(square, square))
    return 2 * len(square) ** 3 / min(seconds(product, 8) for product in products)


def describe() -> None:
    info = Path("/proc/cpuinfo")
    names = [
        line for line in (info.read_text() if info.exists() else "").splitlines() if "model name" in line
    ]
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    gpu = f"{torch.cuda.get_device_name()}, " if DEVICE.type == "cuda" else ""
    click.echo(
        f"{gpu}{cpu}, {os.cpu_count()} cores, {torch.get_num_threads()} threads; torch {torch.__version__}, "
        f"transformers {transformers.__version__}; float32 matmul at {matmul_rate() / 1e9:.0f} GFLOP/s"
    )
