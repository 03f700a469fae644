"""Trains the demo's tiny model on text that every Python has, and writes its study file."""

import json
import math
import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from filelock import FileLock
from tokenizers import ByteLevelBPETokenizer

from cdtrack.domain.home import folder
from cdtrack_runner.worker.display import Display

_BATCH = 16
_RATE = 3e-3
# The model trains on four documents in five, and the study samples from the others.
_HELD_OUT = 5


@dataclass(frozen=True)
class Recipe:
    name: str
    steps: tuple[int, ...]
    width: int
    vocabulary: int
    tokens: int
    modules: int
    study: str


FULL = Recipe(
    "demo",
    steps=(0, 16, 64, 128, 256, 512),
    width=128,
    vocabulary=2048,
    tokens=64,
    modules=200,
    study="penalties = [0.0001, 0.001, 0.01]\ndata.train = 1024\ndata.calibration = 256\ndata.test = 256\nmask.steps = 64\n",
)
QUICK = Recipe(
    "demo-quick",
    steps=(0, 8, 32),
    width=32,
    vocabulary=320,
    tokens=16,
    modules=20,
    study='methods = ["svd", "nmf"]\ndata.train = 64\ndata.calibration = 32\ndata.test = 32\nmask.steps = 16\n',
)


def prepare(recipe: Recipe) -> Path:
    """The study file. What an earlier call finished is kept."""
    root = folder("demo") / recipe.name
    with FileLock(folder("locks") / "demo.lock"):
        if not (root / "study.toml").exists():
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            sources = {
                "reference": list(dict.fromkeys(topics.values())),
                "library": list(library(recipe.modules)),
            }
            for name, texts in sources.items():
                held_out = (json.dumps({"text": text}) + "\n" for text in texts[::_HELD_OUT])
                (root / f"{name}.jsonl").write_text("".join(held_out), encoding="utf-8")
            seen = [
                text for texts in sources.values() for place, text in enumerate(texts) if place % _HELD_OUT
            ]
            _train(recipe, seen, root / "run")
            (root / "study.toml").write_text(_study(recipe), encoding="utf-8")
    return root / "study.toml"


def library(modules: int) -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:modules]:
        yield path.read_text(encoding="utf-8")


def _study(recipe: Recipe) -> str:
    return f"""name = "{recipe.name}"
{recipe.study}data.tokens = {recipe.tokens}
data.sources = [{{ path = "*.jsonl" }}]

[[models]]
name = "tiny-neox"
path = "run"
layers = [0, 1, 3]
"""


def _train(recipe: Recipe, texts: list[str], run: Path) -> None:
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocab_size=recipe.vocabulary, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)
    tokenizer.save_pretrained(run)
    stream = torch.tensor([token for encoded in core.encode_batch(texts) for token in encoded.ids])
    windows = stream.unfold(0, recipe.tokens + 1, 1)

    torch.manual_seed(0)
    config = transformers.GPTNeoXConfig(
        vocab_size=recipe.vocabulary,
        hidden_size=recipe.width,
        intermediate_size=4 * recipe.width,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=recipe.tokens,
    )
    model = transformers.GPTNeoXForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, betas=(0.9, 0.95))
    last = recipe.steps[-1]
    with Display() as display:
        display.line(f"Training a model of {model.num_parameters():,} parameters for {last} steps.")
        for step in range(last + 1):
            display.stage("training", step, last)
            batch = windows[torch.randint(len(windows), (_BATCH,))]
            loss = torch.nn.functional.cross_entropy(
                model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
            )
            if step in recipe.steps:
                model.save_pretrained(run / f"checkpoint-{step}")
                (run / f"checkpoint-{step}" / "trainer_state.json").write_text(
                    json.dumps({"global_step": step})
                )
                display.line(f"  checkpoint-{step}: loss {loss.item():.2f}")
            optimizer.param_groups[0]["lr"] = _RATE * min(
                (step + 1) / 32, 0.55 + 0.45 * math.cos(math.pi * step / last)
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
