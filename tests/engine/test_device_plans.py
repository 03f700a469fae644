"""Whole analyses on the stand-in device: what a step waits for, and what stays in the device's memory."""

import gc
from dataclasses import replace

import pytest
import torch

from cdtrack.domain import cells
from cdtrack_runner import analysis
from cdtrack_runner.analysis import trials
from cdtrack_runner.worker.display import CellBar
from tests.support import autoencoders
from tests.support.elsewhere import DEVICE, elsewhere

CPU = torch.device("cpu")
TOPK = {"methods": "topk", "topk": {"concepts": 32, "active": 4, "tokens": 256}}
TEXT_OBJECTIVES = ["reconstruction", "downstream", "fixed_head", "fisher"]


def computed(trial, device, memory=4 * 2**30, on_stage=None):
    checkpoints = trial.checkpoints()
    planned = trial.plan(checkpoints)
    with CellBar(len(planned.cell_ids), False) as bar:
        bar.stage = on_stage or bar.stage
        return analysis.compute(planned, checkpoints, device, memory, bar)


@pytest.mark.usefixtures("brief_fits")
@pytest.mark.parametrize(
    "trial",
    [
        trials.Trial("text", {"objectives": TEXT_OBJECTIVES, "positions": "all", "keep_error": True}),
        trials.Trial("sparse transfer", {"objectives": "transfer", "positions": "all", **TOPK}),
        trials.Trial(
            "task", {"objectives": ["task", "downstream"], "stages": list(cells.KINDS), **TOPK}, True
        ),
    ],
    ids=lambda trial: trial.name,
)
def test_no_step_of_a_fit_waits_for_the_device_or_for_a_copy_to_it(trial):
    waits = {}
    with elsewhere() as devices:

        def note(stage, done, total):
            # The first steps record each batch, so the last but one is watched.
            if stage.startswith("fitting") and total > 2 and done >= total - 2:
                waits.setdefault(stage, []).append((devices.reads, devices.blocking_copies))

        computed(replace(trial, keys={**trial.keys, "steps": 4, "batch_size": 32}), DEVICE, on_stage=note)
    assert "fitting masks" in waits
    assert min(devices.reads, devices.blocking_copies) > 0
    assert {stage: counts[0::2] for stage, counts in waits.items()} == {
        stage: counts[1::2] for stage, counts in waits.items()
    }


@pytest.mark.parametrize("plan_is_right", [True, False])
@pytest.mark.usefixtures("quick_garbage_collection")
def test_saved_autoencoders_take_turns_on_a_device_that_has_no_room_for_all(
    plan_is_right, tmp_path, monkeypatch, caplog
):
    autoencoders.accept_any(monkeypatch)
    saved, bytes_of_each = [], 2 * 2048 * 16 * 4
    for number in range(8):
        weights = autoencoders.weights(2048, number, width=16)
        weights["b_enc"][16:] = -1e4
        folder = autoencoders.saelens(tmp_path / str(number), tensors=weights)
        saved.append(autoencoders.entry(folder, name=f"sae{number}", model="model"))
    sizes = {"tokens": 4, "train": 8, "calibration": 2, "test": 2, "steps": 1}
    trial = trials.Trial(
        "saved", {"dictionaries": saved, "methods": [entry["name"] for entry in saved], **sizes}
    )

    room = 7 * bytes_of_each
    with elsewhere({DEVICE: room}) as devices:
        store = computed(trial, DEVICE, 2**30 + room * (1 if plan_is_right else 100))
        gc.collect()
    assert devices.used[DEVICE] == 0
    assert ("Out of memory" in caplog.text) != plan_is_right
    expected = {cell: done.result.measures["kl"] for cell, done in computed(trial, CPU).finished.items()}
    assert len(expected) == 8
    assert {cell: done.result.measures["kl"] for cell, done in store.finished.items()} == pytest.approx(
        expected, rel=1e-3
    )
