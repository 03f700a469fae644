"""Saved autoencoders and the other methods at enqueue: what is read, what is refused, and what decides a cell."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from cdtrack.domain.errors import CdtrackError
from cdtrack.export import autoencoders as export
from cdtrack.export.cell_files import Exported
from cdtrack.study import spec
from cdtrack.study.dictionaries import hook_points, saved
from cdtrack.study.enqueue import enqueue
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.model import families
from tests.support import autoencoders, tiny
from tests.support.autoencoders import entry, saelens, sparsify

OLD = {"metadata": None, "architecture": None, "hook_point": "blocks.2.hook_resid_pre"}
CENTRED = {
    "metadata": {
        "hook_name": "blocks.1.hook_mlp_out",
        "model_from_pretrained_kwargs": {"center_writing_weights": True},
    }
}
WEIGHTS = autoencoders.weights()


def read(folder, model_type="gpt_neox", **keys):
    autoencoder = saved.find(
        spec.SavedDictionary(**entry(folder, **keys) | {"path": folder and str(folder)})
    ).for_model(model_type)
    return autoencoder, Autoencoder.unpack(safetensors.torch.load(autoencoder.serialised()))


@pytest.mark.parametrize(
    ("config", "centred"),
    [
        ({}, False),
        ({"apply_b_dec_to_input": False, "architecture": "jumprelu"}, False),
        ({"architecture": "topk", "k": 3, "rescale_acts_by_decoder_norm": True}, False),
        ({"normalize_activations": "layer_norm"}, False),
        ({"normalize_activations": "constant_norm_rescale", **CENTRED}, True),
        ({"tensors": {name: one.bfloat16() for name, one in WEIGHTS.items()}}, False),
        (
            {
                **OLD,
                "activation_fn_str": "topk",
                "activation_fn_kwargs": {"k": 5},
                "tensors": WEIGHTS | {"scaling_factor": torch.ones(48)},
            },
            False,
        ),
        ({"format": "sparsify"}, False),
    ],
)
def test_a_file_gives_the_codes_and_reconstruction_of_its_format(tmp_path, config, centred):
    name = config.get("format", "saelens")
    getattr(autoencoders, name)(tmp_path, **config)
    values = 2 * torch.randn(30, tiny.WIDTH, generator=torch.manual_seed(0)) + 1
    made = read(tmp_path, format=name)[1]
    codes, expected = made.encode(values), autoencoders.by_formula(tmp_path, values, centred)
    found = (
        made.dense_codes(values)[0].double(),
        codes.restored(codes.product(made.atoms) + made.offset).double(),
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert 0 < len(codes.values) < 30 * 36


@pytest.mark.parametrize(
    ("place", "model_name", "centred", "rescaled"),
    [
        ("jbloom/GPT2-Small-SAEs-Reformatted/any", "gpt2-small", True, False),
        ("JoshEngels/Mistral-7B-Residual-Stream-SAEs/mistral_7b_layer_8", "mistral-7b", False, True),
        ("neuronpedia/gpt2-small__res_sce-ajt/2-res_sce-ajt", "gpt2-small", False, False),
    ],
)
def test_a_published_release_is_read_as_saelens_reads_it(tmp_path, hub, place, model_name, centred, rescaled):
    repo, subfolder = place.rsplit("/", 1)
    hub.publish(repo, saelens(tmp_path / place, **OLD, model_name=model_name).parent)
    found, made = read(None, repo=repo, subfolder=subfolder)
    assert (made.centred, made.rescaled) == (centred, rescaled)
    if centred or rescaled:
        assert read(tmp_path / place)[0].id == found.id != read(saelens(tmp_path / "plain"))[0].id


def test_a_copy_of_a_centred_release_is_known_by_its_folder_or_asks(tmp_path):
    assert read(saelens(tmp_path / "blocks.2.hook_resid_pre", **OLD, model_name="gpt2-small"))[1].centred
    assert not read(saelens(tmp_path / "blocks.2.hook_resid_pre", **OLD, model_name="pythia-70m"))[1].centred
    with pytest.raises(CdtrackError, match="or set `centred`"):
        read(saelens(tmp_path / "renamed", **OLD, model_name="gpt2-small"))
    assert read(tmp_path / "renamed", centred=True)[1].centred


def test_a_model_with_rms_norm_is_centred_only_if_the_study_says_so(tmp_path):
    plain = read(saelens(tmp_path / "plain"))[0].id
    found, made = read(saelens(tmp_path / "a", **CENTRED), "llama")
    assert (made.centred, found.id) == (False, plain)
    assert read(tmp_path / "a", "llama", centred=True)[1].centred
    for family in tiny.CAUSAL:
        model = tiny.model(family)
        has_rms = any("RMSNorm" in type(one).__name__ for one in model.modules())
        assert read(tmp_path / "a", model.config.model_type)[1].centred != has_rms, family


def test_it_is_known_by_its_weights_and_what_they_mean_wherever_and_however_it_was_saved(tmp_path):
    first = read(saelens(tmp_path / "a"))[0].id
    config = json.loads((shutil.copytree(tmp_path / "a", tmp_path / "b") / "cfg.json").read_text()) | {
        "device": "cuda"
    }
    (tmp_path / "b/cfg.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert (
        read(tmp_path / "b")[0].id
        == read(tmp_path, subfolder="a")[0].id
        == read(tmp_path / "a/sae_weights.safetensors")[0].id
        == first
    )
    others = [
        {"tensors": autoencoders.weights(seed=1)},
        {"apply_b_dec_to_input": False},
        {"architecture": "topk", "k": 2},
        {"normalize_activations": "layer_norm"},
    ]
    ids = {read(saelens(tmp_path / "c", **config))[0].id for config in others}
    assert len(ids | {first, read(tmp_path / "a", centred=True)[0].id}) == 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_study(tmp_path_factory.mktemp("run")).parent


def study(folder, dictionaries=(), model=None, **keys):
    return {
        "name": "s",
        "methods": [*dict.fromkeys(one["name"] for one in dictionaries)],
        "objectives": ["downstream", "transfer"],
        "controls": 0,
        "dictionaries": dictionaries,
        "data": {
            "tokens": 12,
            "train": 32,
            "calibration": 16,
            "test": 16,
            "sources": [folder / "text.jsonl"],
        },
        "models": [{"name": "tiny", "path": folder / "run", "layers": range(3)} | (model or {})],
    } | keys


def cut(folder):
    file = folder / "sae_weights.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    return folder


def garbled(folder):
    (folder / "cfg.json").write_text('{"d_in": 32,')
    return folder


REFUSED = {
    "is damaged": lambda at: entry(cut(saelens(at))),
    "cfg.json is not JSON": lambda at: entry(garbled(saelens(at))),
    "b_enc is not finite": lambda at: entry(
        saelens(at, tensors=WEIGHTS | {"b_enc": torch.full((48,), torch.nan)})
    ),
    r"W_enc has the shape \(32, 48\), where its cfg.json calls for \(32, 64\)": lambda at: entry(
        saelens(at, d_sae=64)
    ),
    "reads a width of 16, but tiny has 32": lambda at: entry(
        saelens(at, tensors=autoencoders.weights(width=16))
    ),
    'Write site = "residual" and layer = 0': lambda at: entry(saelens(at, "blocks.1.hook_resid_pre")),
    'Write site = "mlp" and layer = 2': lambda at: entry(
        sparsify(at / "layers.2.mlp/seed0"), format="sparsify"
    ),
    "hook_resid_mid, which in a gpt_neox model is none of the sites": lambda at: entry(
        saelens(at, "blocks.1.hook_resid_mid")
    ),
    "hook_resid_pre, which in a gpt_neox model is none": lambda at: entry(
        saelens(at, "blocks.0.hook_resid_pre")
    ),
    "gpt_neox.final_layer_norm, which in": lambda at: entry(saelens(at, "gpt_neox.final_layer_norm")),
    "is final_layer_norm, which in": lambda at: entry(sparsify(at / "final_layer_norm"), format="sparsify"),
    "single attention head": lambda at: entry(saelens(at, **OLD, hook_point_head_index=1)),
    "architecture is 'abstopk'": lambda at: entry(
        saelens(at, **OLD, activation_fn="topk", activation_fn_kwargs={"k": 5, "signed": True})
    ),
    "a transcoder or has a skip": lambda at: entry(sparsify(at, transcode=True), format="sparsify"),
    "no dictionary of one site": lambda at: entry(saelens(at, architecture="skip_transcoder")),
    "activation is 'groupmax'": lambda at: entry(sparsify(at, activation="groupmax"), format="sparsify"),
    "architecture is 'gated'": lambda at: entry(saelens(at, architecture="gated")),
    "whose scale is not in the files": lambda at: entry(
        saelens(at, normalize_activations="expected_average_only_in")
    ),
    "also has the tensor scaling_factor": lambda at: entry(
        saelens(at, tensors=WEIGHTS | {"scaling_factor": torch.rand(48)})
    ),
    "k in its cfg.json is 49": lambda at: entry(saelens(at, architecture="topk", k=49)),
    "Set `format` to 'sparsify'": lambda at: entry(sparsify(at)),
    "Set `subfolder` to one such as: layers.1.mlp": lambda at: entry(
        sparsify(at / "layers.1.mlp").parent, format="sparsify"
    ),
    "Add 'residual' to its `sites`": lambda at: entry(saelens(at), site="residual"),
    "List 7 in its `layers`": lambda at: entry(saelens(at, "blocks.7.hook_mlp_out"), layer=7),
    "no model 'tini'. Did you mean 'tiny'": lambda at: entry(saelens(at), model="tini"),
    "no checkpoint 'checkpoint-30'": lambda at: entry(saelens(at), checkpoint="checkpoint-30"),
    "which is a method's": lambda at: entry(saelens(at), name="TopK"),
}


def test_a_damaged_or_mismatched_file_is_refused_with_its_cause_and_adds_no_cell(
    database, sql, folder, tmp_path
):
    for number, (message, make) in enumerate(REFUSED.items()):
        with pytest.raises(CdtrackError, match=rf"dictionaries\[0\] .*{message}"):
            enqueue(database, study(folder, [make(tmp_path / str(number))]))
    first = entry(saelens(tmp_path / "first"))
    larger = entry(saelens(tmp_path / "larger", tensors=autoencoders.weights(64)), checkpoint="checkpoint-10")
    for message, keys in {
        "another entry has the same name": {"dictionaries": [first, first]},
        "it has 64 concepts, and another checkpoint's has 48": {"dictionaries": [first, larger]},
        "Add 'sae' to `methods`": {"dictionaries": [first], "methods": "svd"},
        "is 'sea', which is unknown. Did you mean 'sae'": {"dictionaries": [first], "methods": "sea"},
        "topk.active is 32, but tiny has K = 8": {"methods": "topk", "model": {"concepts": 8}},
        r"at most 32. Lower it. topk alone can have more": {
            "methods": ["svd", "topk"],
            "model": {"concepts": 64},
        },
    }.items():
        with pytest.raises(CdtrackError, match=message):
            enqueue(database, study(folder, **keys))
    assert sql("SELECT count(*) FROM cells") == [0]


def test_an_entry_serves_its_own_layer_and_checkpoint_and_its_name_decides_no_cell(
    database, sql, folder, tmp_path
):
    final, early = (
        saelens(tmp_path / "final"),
        saelens(tmp_path / "early", tensors=autoencoders.weights(seed=1)),
    )
    last_only = entry(saelens(tmp_path / "2", "blocks.2.hook_mlp_out"), layer=2, checkpoint="checkpoint-20")
    entries = [entry(final), entry(early, checkpoint="checkpoint-10"), last_only]
    assert enqueue(database, study(folder, entries), dry_run=True).cells == 6
    assert sql("SELECT count(*) FROM artifacts") == [0]
    assert enqueue(database, study(folder, entries)).added == 6
    ours, theirs = (read(one)[0].id for one in (final, early))
    assert sql(
        "SELECT g.layer, step, g.objective, c.method FROM study_cells g LEFT JOIN cells c ON id = cell_id ORDER BY 1, 2, 3"
    ) == [
        (1, 10, "downstream", f"saved:{theirs}"),
        (1, 10, "transfer", f"saved:{theirs}:{ours}"),
        *((1, 20, objective, f"saved:{ours}") for objective in ("downstream", "transfer")),
        *((2, 10, objective, None) for objective in ("downstream", "transfer")),
        *((2, 20, objective, f"saved:{ours}") for objective in ("downstream", "transfer")),
    ]
    assert (
        enqueue(
            database, study(folder, [one | {"name": "other"} for one in entries], {"concepts": 4}, name="t")
        ).added
        == 0
    )
    assert sql("SELECT count(*) FROM artifacts") == [2]


def test_one_that_is_worse_than_the_mean_wherever_it_serves_fails_its_cells(
    database, sql, cdtrack, folder, tmp_path
):
    entries = [
        entry(saelens(tmp_path / name, tensors=autoencoders.exact(gain)), name=name)
        # Judging the misfit loads other checkpoints. That must not fail the one that comes after it.
        for name, gain in (("misfit", 3), ("rough", 1.3))
    ]
    enqueue(database, study(folder, entries))
    cdtrack("work", "--drain", status=1)
    assert sql("SELECT DISTINCT method FROM cell_results") == ["rough"]
    assert sql("SELECT DISTINCT method FROM cell_status WHERE error LIKE '%does not fit layer 1%'") == [
        "misfit"
    ]


def test_the_relative_error_is_over_the_variance(tmp_path):
    values = torch.randn(2000, tiny.WIDTH, generator=torch.manual_seed(0))
    autoencoder = read(saelens(tmp_path, tensors=autoencoders.exact(3)))[1]
    assert autoencoder.relative_error(values) == pytest.approx(4, rel=0.01)


def test_one_on_the_hub_is_the_same_dictionary_also_offline(database, hub, folder, tmp_path):
    sparsify(tmp_path / "repo/layers.1.mlp")
    hub.publish("lab/saes", tmp_path / "repo", "v1")
    remote = entry("", format="sparsify", repo="lab/saes", revision="v1", subfolder="layers.1.mlp") | {
        "path": None
    }
    assert enqueue(database, study(folder, [remote])).added == 4
    assert (
        enqueue(database, study(folder, [entry(tmp_path / "repo/layers.1.mlp", format="sparsify")])).added
        == 0
    )
    with pytest.raises(CdtrackError, match=r"one such as: layers\.1\.mlp"):
        enqueue(database, study(folder, [remote | {"subfolder": None}]))
    hub.go_offline()
    assert enqueue(database, study(folder, [remote])).added == 0
    with pytest.raises(CdtrackError, match='Write site = "mlp" and layer = 1'):
        enqueue(database, study(folder, [remote | {"layer": 2}]))


def test_topks_settings_decide_only_its_own_cells_and_neurons_ignore_k(database, sql, folder):
    def added(model=None, **topk):
        return enqueue(
            database,
            study(
                folder, model={"layers": [1]} | (model or {}), methods=["svd", "neurons", "topk"], topk=topk
            ),
        ).added

    assert [
        added(),
        added(active=32),
        added(active=8),
        added(concepts=128),
        added({"concepts": 4}, concepts=128),
    ] == [12, 0, 4, 0, 4]
    ks = "SELECT DISTINCT g.method, k FROM study_cells g JOIN cells c ON c.id = cell_id JOIN budgets b ON b.id = budget_id ORDER BY 1"
    assert sql(ks) == [("neurons", 32), ("svd", 4), ("topk", 128)]


@pytest.mark.parametrize("family", tiny.CAUSAL | tiny.MASKED)
def test_a_modules_path_is_accepted_just_if_its_output_is_a_sites(family):
    model, outputs = tiny.model(family), {}
    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, path=path: outputs.update({path: flat(output)}))
    with torch.no_grad():
        model(torch.tensor([[2, 9, 30, 17, 5]]))
    description = families.FAMILIES.get(family) or families.dissect(model, "residual").family
    # ALBERT's one group of layers is called last as the last layer.
    block, layer = f"{description.blocks}.{int(family != 'albert')}", None if family == "albert" else 1
    # A hybrid has attention in only some of its blocks, and Mamba has neither that nor an MLP.
    paths = {
        "mlp": f"{block}.{description.mlp}",
        "attention": f"{block}.{description.attention or 'self_attn'}",
    }
    sites = {site: outputs[path] for site, path in (paths | {"residual": block}).items() if path in outputs}

    def accepted(path):
        with contextlib.suppress(CdtrackError):
            return hook_points.site_of(path, family)

    expected = {
        path: (site, layer)
        for path, output in outputs.items()
        for site, values in sites.items()
        if path.startswith(block) and output is not None and torch.equal(output, values)
    }
    others = [path for path in outputs if path.startswith(block) or not path.startswith(description.blocks)]
    assert {path: accepted(path) for path in others if accepted(path)} == expected


def flat(output):
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first.flatten().clone() if torch.is_tensor(first) else None


@pytest.mark.parametrize(
    ("name", "model_type", "site"),
    [
        ("hook_resid_post", "bert", None),
        ("hook_normalized_resid_post", "bert", "residual"),
        ("hook_mlp_out", "gemma2", None),
        ("mlp.hook_out", "gemma2", "mlp"),
        ("hook_attn_out", "granite", None),
        ("mlp.hook_out", "bloom", None),
        ("attn.o.hook_out", "llama", "attention"),
        ("ln2.hook_normalized", "llama", None),
    ],
)
def test_transformer_lenss_names_are_sites_only_where_no_norm_or_sum_lies_between(name, model_type, site):
    if site:
        assert hook_points.site_of(f"blocks.3.{name}", model_type) == (site, 3)
    else:
        with pytest.raises(CdtrackError, match="none of the sites"):
            hook_points.site_of(f"blocks.3.{name}", model_type)


@pytest.mark.parametrize(
    ("checkpoint_id", "first_tokens", "options", "has_bos"),
    [
        ("a" * 40, [2, 2], {"revision": "a" * 40}, True),
        ("a" * 40 + ":bin", [7, 9], {"revision": "a" * 40, "use_safetensors": False}, False),
        ("a" * 64, [7, 9], {}, False),
    ],
)
def test_an_export_for_saelens_names_its_revision_and_its_bos(
    tmp_path, checkpoint_id, first_tokens, options, has_bos
):
    tensors = {
        name: tensor.numpy() for name, tensor in read(sparsify(tmp_path), format="sparsify")[1].pack().items()
    }
    tensors["input_ids"] = np.array([[first, 5] for first in first_tokens])
    metadata = {
        "method_id": "topk:{}",
        "kind": "causal",
        "site": "layers.1.mlp",
        "site_kind": "mlp",
        "checkpoint_id": checkpoint_id,
    }
    export.write(Exported(tensors, metadata), tmp_path / "out", "saelens")
    written = json.loads((tmp_path / "out/cfg.json").read_text())["metadata"]
    assert (written["model_from_pretrained_kwargs"], written["prepend_bos"]) == (options, has_bos)
