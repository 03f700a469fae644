"""Circuits by the hooks that a researcher would write: one row at a time, without padding, on an untouched model."""

import random
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace

import torch

from cdtrack_runner.engine import task_examples
from tests.support import candidates, tiny

_LLAMA, _BERT = ("self_attn.o_proj", "mlp"), ("attention.output.dense", "output.dense")
# Within a block: the projection that heads go into, and the MLP.
_MODULES = {
    **dict.fromkeys(("bert", "roberta", "electra", "deberta", "deberta-v2"), _BERT),
    "gpt_neox": ("attention.dense", "mlp"),
    "gpt2": ("attn.c_proj", "mlp"),
    "gpt_neo": ("attn.attention.out_proj", "mlp"),
    "opt": ("self_attn.out_proj", "fc2"),
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "falcon": ("self_attention.dense", "mlp"),
    "mpt": ("attn.out_proj", "ffn.down_proj"),
    "jamba": ("self_attn.o_proj", "feed_forward"),
    "modernbert": ("attn.Wo", "mlp"),
    "distilbert": ("attention.out_lin", "ffn"),
    "albert": ("albert_layers.0.attention.dense", "albert_layers.0.ffn_output"),
}
HEADS, LAYERS = 4, 3


def rows(kind, count, seed=0):
    """With one token on each side, and a counterfactual that differs from the middle of the prompt on."""
    chance, made = random.Random(seed), []
    for number in range(count):
        own, other = ([2, *chance.choices(range(5, tiny.VOCABULARY), k=3 + number % 4)] for _ in range(2))
        other[: len(own) // 2] = own[: len(own) // 2]
        target = len(own) - 1 if kind == "causal" else 1
        if kind == "masked":
            own[target] = other[target] = 4
        answer, foil = chance.sample(range(5, tiny.VOCABULARY), 2)
        made.append(
            SimpleNamespace(
                input_ids=own, target=target, candidates=None, answers=1, answer_id=answer, foil_id=foil,
                counterfactual_ids=other, document=number, start=0, stop=0,
            )
        )  # fmt: skip
    return made


def examples(kind, train, calibration, test):
    return task_examples.batches({"train": train, "calibration": calibration, "test": test}, kind)


class ByHand:
    """An activation is keyed by ("heads" | "mlp" | "mixer", layer), and is (T, width)."""

    def __init__(self, family, model, train):
        self._family, self._model, self._is_causal = family, model, tiny.kind(family) == "causal"
        self._clean = {}
        # A token that candidates share counts once.
        tokens = {}
        for number, row in enumerate(train):
            for candidate in row.candidates or [[0]]:
                ids = [*row.input_ids, *candidate[:-1]]
                read = self._read(ids)
                for place in range(self._is_causal, len(ids)):
                    tokens[number, tuple(ids[: place + 1])] = {
                        key: values[place] for key, values in read.items()
                    }
        self.means = {key: torch.stack([token[key] for token in tokens.values()]).mean(0) for key in read}

    def score(self, row, ablated=(), ablation="mean", direct=False, only_scored=False):
        """With the components of these names ablated. If `direct`, all others keep their clean activations."""

        @cache
        def table(tail):
            """For a candidate that is `tail` and one more token."""
            ids = [*row.input_ids, *tail]
            others = self.means if ablation == "mean" else self._read([*row.counterfactual_ids, *tail])
            clean = self._read(ids) if direct else None
            places = range(row.target, row.target + len(tail) + 1) if only_scored else range(len(ids))
            places = [place for place in places if place or ablation != "mean" or not self._is_causal]

            def edit(key, own):
                (site, layer), new = key, (clean[key] if direct else own).clone()
                names = (
                    [f"{layer}.{head}" for head in range(HEADS)] if site == "heads" else [f"{site} {layer}"]
                )
                for name, mine, theirs in zip(
                    names, *(v.chunk(len(names), -1) for v in (new, others[key].expand_as(new))), strict=True
                ):
                    if name in ablated:
                        mine[places] = theirs[places]
                return new

            return self._logits(ids, edit)[row.target : row.target + len(tail) + 1].double().log_softmax(-1)

        listed = SimpleNamespace(
            candidates=row.candidates or [[row.answer_id], [row.foil_id]], answers=row.answers
        )
        return float(candidates.judged(listed, lambda candidate: table(tuple(candidate[:-1])))[0])

    def _read(self, ids):
        if not (read := self._clean.setdefault(tuple(ids), {})):
            self._logits(ids, lambda key, own: read.setdefault(key, own.clone()).clone())
        return read

    @torch.no_grad()
    def _logits(self, ids, edit):
        calls, (projection, mlp) = Counter(), _MODULES.get(self._family, _LLAMA)

        def edited(site, layer, values):
            # ALBERT calls one module for each layer.
            key = site, layer + calls[site, layer]
            calls[site, layer] += 1
            return edit(key, values.reshape(len(ids), -1)).view_as(values)

        def after(site, layer, _module, _inputs, output):
            if torch.is_tensor(output):
                return edited(site, layer, output)
            return edited(site, layer, output[0]), *output[1:]

        def before(layer, _module, inputs):
            return edited("heads", layer, inputs[0])

        blocks = next(
            module
            for name, module in self._model.named_modules()
            if isinstance(module, torch.nn.ModuleList)
            and "vis" not in name
            and (len(module) == LAYERS or self._family == "albert")
        )
        with ExitStack() as stack:
            for layer, block in enumerate(blocks):
                for name, module in block.named_modules():
                    if name == projection:
                        stack.enter_context(module.register_forward_pre_hook(partial(before, layer)))
                    elif name in (mlp, "linear_attn", "mamba", "mixer"):
                        site = "mlp" if name == mlp else "mixer"
                        stack.enter_context(module.register_forward_hook(partial(after, site, layer)))
            return self._model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
