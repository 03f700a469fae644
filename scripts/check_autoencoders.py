"""Autoencoders that SAELens and sparsify wrote, and ones that cdtrack wrote for them, against those libraries.

python -m venv peers && peers/bin/pip install sae-lens eai-sparsify
python -m scripts.check_autoencoders peers/bin/python
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
import transformers
from safetensors.numpy import load_file, save_file
from scipy.sparse import csr_array

import cdtrack

REPO, TOKENS, LAYER = "EleutherAI/pythia-14m", 24, 2
TOLERANCE = 1e-3
MODULES = {"residual": "", "mlp": ".mlp", "attention": ".attention"}


def case(
    name, site, hook=None, format="saelens", architecture="topk", centred=False, dtype="float32", **options
):
    """Without `hook`, the peer reads the module of the transformers model itself."""
    module = f"layers.{LAYER}{MODULES[site]}"
    return name, {
        "format": format, "site": site, "architecture": architecture, "centred": centred, "dtype": dtype, "options": options,
        "hook": hook or f"gpt_neox.{module}", "class": "TransformerBridge" if hook else "AutoModelForCausalLM",
        "path": f"{name}/{module}" if format == "sparsify" else name,
    }  # fmt: skip


THEIRS = dict(
    [
        case(
            "relu",
            "residual",
            f"blocks.{LAYER + 1}.hook_resid_pre",
            architecture="relu",
            apply_b_dec_to_input=False,
        ),
        case(
            "relu-centred", "residual", f"blocks.{LAYER}.hook_resid_post", architecture="relu", centred=True
        ),
        case("jumprelu", "mlp", f"blocks.{LAYER}.hook_mlp_out", architecture="jumprelu"),
        case("topk-plain", "attention", f"blocks.{LAYER}.hook_attn_out"),
        case("topk-rescaled", "residual", rescale_acts_by_decoder_norm=True, dtype="bfloat16"),
        case("layer-norm", "residual", normalize_activations="layer_norm"),
        case("constant-norm", "mlp", normalize_activations="constant_norm_rescale"),
        case("sparsify", "mlp", format="sparsify"),
    ]
)
OURS = dict([case("for-saelens", "residual"), case("for-sparsify", "residual", format="sparsify")])


def passages(tokenizer):
    """Each is one passage to cdtrack, and longer than TOKENS."""
    words = [word for word in " ".join(topics.values()).split() if word.isascii()]
    texts = [
        ("¶ " + " ".join(words[start : start + 40]))[: 6 * TOKENS].strip() for start in range(0, 32000, 40)
    ]
    return [text for text in texts if len(tokenizer(text).input_ids) > TOKENS]


def differences(cell, theirs, centred):
    """Relative to the whole table's size."""
    held = cell.tensors
    parts = tuple(held[f"codes.{name}"] for name in ("values", "concepts", "starts"))
    ours = {"codes": csr_array(parts, shape=theirs["codes"].shape).toarray()}
    # TransformerLens's model never has the mean that is put back here.
    ours["reconstruction"] = (
        cell.reconstruct(gates=np.ones_like(cell.gates)) - centred * held["codes.shift"][:, None]
    )
    return [np.linalg.norm(ours[name] - theirs[name]) / np.linalg.norm(theirs[name]) for name in ours]


@click.command()
@click.argument("python")
def main(python):
    model = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)
    texts, found = passages(tokenizer), {}
    sizes = {
        "tokens": TOKENS,
        "train": 128,
        "calibration": 16,
        "test": 32,
        "steps": 2,
        "objectives": "reconstruction",
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def peer(step, cases):
            subprocess.run(
                [
                    python,
                    Path(__file__).with_name("autoencoder_peers.py"),
                    step,
                    folder,
                    REPO,
                    json.dumps(cases),
                ],
                check=True,
            )

        save_file(
            {"ids": np.array([tokenizer(text).input_ids[:TOKENS] for text in texts[:256]])},
            folder / "train.safetensors",
        )
        peer("write", THEIRS)
        for name, one in (THEIRS | OURS).items():
            entry = {
                "name": name,
                "format": one["format"],
                "path": folder / one["path"],
                "site": one["site"],
                "layer": LAYER,
            }
            keys = (
                {"methods": name, "dictionaries": [entry]}
                if name in THEIRS
                else {"methods": "topk", "topk": {"tokens": 100_000}}
            )
            result = cdtrack.analyze(
                model,
                tokenizer,
                texts,
                layers=[LAYER],
                sites=one["site"],
                positions="all",
                progress=False,
                **sizes,
                **keys,
            )
            found[name] = cell, _ = result.cell(1), result.cells.ce_recovered_full[0]
            if name in OURS:
                cell.export_dictionary(folder / one["path"], one["format"])
            save_file(
                {"ids": np.column_stack([cell.tensors["input_ids"], cell.tensors["gold"]])},
                folder / f"{name}.ids.safetensors",
            )
        peer("evaluate", THEIRS | OURS)

        click.echo(f"{'':16}{'codes':>10}{'rebuilt':>10}{'ce_recovered_full':>20}{'ce_loss_score':>16}")
        wrong = []
        for name, (cell, ours) in found.items():
            theirs = load_file(folder / f"{name}.theirs.safetensors")
            apart, score = (
                differences(cell, theirs, (THEIRS | OURS)[name]["centred"]),
                theirs.get("ce_loss_score"),
            )
            click.echo(
                f"{name:16}{apart[0]:10.1e}{apart[1]:10.1e}{ours:20.5f}{'none' if score is None else f'{score:.5f}':>16}"
            )
            wrong += [name] * (
                not all(gap <= TOLERANCE for gap in [*apart, *([] if score is None else [abs(ours - score)])])
            )
    if wrong:
        sys.exit(f"These differ by more than {TOLERANCE}: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
