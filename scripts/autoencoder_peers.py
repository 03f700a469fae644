"""The half of `check_autoencoders` that runs where SAELens and sparsify are installed. It does not import cdtrack."""

import json
import sys
from functools import cache
from pathlib import Path

import sae_lens
import sparsify
import torch
import transformers
from sae_lens.evals import get_recons_loss
from sae_lens.load_model import load_model
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.activation_scaler import ActivationScaler
from safetensors.torch import load_file, save_file

K, ACTIVE = 1024, 16
CLASSES = {
    "relu": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig),
    "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig),
    "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig),
}


@cache
def hooked(repo, class_name, centred):
    # transformers would keep the checkpoint's float16.
    options = (
        {"dtype": torch.float32}
        if class_name == "AutoModelForCausalLM"
        else {"center_writing_weights": centred}
    )
    return load_model(class_name, repo, "cpu", options).eval()


@torch.no_grad()
def read(model, ids, hook_name):
    """At every token but the first."""
    seen = []
    model.run_with_hooks(ids, fwd_hooks=[(hook_name, lambda values, hook: seen.append(values))])
    return seen[0][:, 1:].flatten(0, 1)


def train(autoencoder, reconstruct, values):
    """Briefly, so that the reconstruction is worth measuring."""
    optimizer = torch.optim.Adam(autoencoder.parameters(), 3e-3)
    for _ in range(100):
        batch = values[torch.randint(len(values), (256,))]
        optimizer.zero_grad()
        (reconstruct(batch) - batch).square().mean().backward()
        optimizer.step()


def write(folder, repo, cases):
    ids = load_file(folder / "train.safetensors")["ids"]
    for name, case in cases.items():
        torch.manual_seed(0)
        values = read(hooked(repo, case["class"], case["centred"]), ids, case["hook"])
        if case["format"] == "sparsify":
            made = sparsify.SparseCoder(values.shape[1], sparsify.SparseCoderConfig(num_latents=K, k=ACTIVE))
            train(made, lambda batch, made=made: made(batch).sae_out, values)
            made.save_to_disk(folder / case["path"])
            continue
        kind, config = CLASSES[case["architecture"]]
        metadata = SAEMetadata(
            model_name=repo,
            hook_name=case["hook"],
            model_from_pretrained_kwargs={"center_writing_weights": case["centred"]},
        )
        active = {"k": ACTIVE} if case["architecture"] == "topk" else {}
        made = kind(config(values.shape[1], K, metadata=metadata, **active, **case["options"]))
        if case["architecture"] == "jumprelu":
            made.threshold.data.uniform_(0, 0.5 * float(values.std()))
        train(made, made, values)
        made.to(getattr(torch, case.get("dtype", "float32"))).save_model(folder / case["path"])
        print(f"SAELens wrote {name}.", flush=True)


@torch.no_grad()
def evaluate(folder, repo, cases):
    for name, case in cases.items():
        ids = load_file(folder / f"{name}.ids.safetensors")["ids"]
        model = hooked(repo, case["class"], case["centred"])
        values = read(model, ids[:, :-1], case["hook"])
        if case["format"] == "sparsify":
            found = sparsify.SparseCoder.load_from_disk(folder / case["path"])
            output = found(values)
            codes = torch.zeros(len(values), found.num_latents).scatter(
                1, output.latent_indices, output.latent_acts
            )
            results = {"codes": codes, "reconstruction": output.sae_out}
        else:
            found = sae_lens.SAE.load_from_disk(folder / case["path"]).float()
            results = {"reconstruction": found(values), "codes": found.encode(values)}
            # Every text starts with a token that it does not hold again, so this leaves the first position alone.
            losses = get_recons_loss(found, model, ActivationScaler(), ids, False, True, [int(ids[0, 0])])
            zero, rebuilt, clean = (
                losses[f"ce_loss_{key}"].mean() for key in ("with_ablation", "with_sae", "without_sae")
            )
            results["ce_loss_score"] = (zero - rebuilt) / (zero - clean)
        save_file(
            {key: one.contiguous() for key, one in results.items()}, folder / f"{name}.theirs.safetensors"
        )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    step, folder, repo, cases = sys.argv[1:]
    {"write": write, "evaluate": evaluate}[step](Path(folder), repo, json.loads(cases))
