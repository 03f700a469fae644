"""A run's folder that holds two branches of training."""

import json
import os
import random
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from cdtrack.domain.errors import CdtrackError
from cdtrack.study import spec
from cdtrack.study.models import pinning
from cdtrack.study.models.runs import Run
from tests.support import tiny

HOUR = 3600


@pytest.fixture(scope="module")
def write(saved_run):
    """Writes a checkpoint at a time. `losses` gives the logged loss of each step."""

    def checkpoint(run, step, at, losses=None):
        place = shutil.copytree(saved_run / "checkpoint-10", run / f"checkpoint-{step}", dirs_exist_ok=True)
        history = [{"step": logged, "loss": loss} for logged, loss in (losses or {}).items()]
        (place / "trainer_state.json").write_text(json.dumps({"log_history": history}))
        for file in place.iterdir():
            os.utime(file, (at + 0.5 * (file.name == "trainer_state.json"),) * 2)

    return checkpoint


def train(write, run, branches, gap=HOUR):
    """Each branch is the step that it resumes from and those that it saves. Gives the steps on the way to the last."""
    losses, living, clock = {}, [], 0
    for number, (start, steps) in enumerate(branches):
        living = [step for step in living if step <= start] + steps
        losses = {step: loss for step, loss in losses.items() if step <= start}
        for saved in steps:
            losses |= {step: number + 1 / step for step in range(start + 1, saved + 1)}
            write(run, saved, clock := clock + gap, losses)
    return living


def as_run(folder, live=False):
    return Run(spec.ModelEntry.model_construct(name="m", path=str(folder)), live)


def steps_of(run):
    return [candidate.step for candidate in run.scan(lambda _: None)]


def copied(run, order):
    """Gives the files the times of a copy that takes a second for each."""
    for second, file in enumerate(order(sorted(run.glob("*/*")))):
        os.utime(file, (10**6 + second,) * 2)


ROLLED_BACK = [(0, [10, 20, 30, 40]), (20, [25, 35, 45])]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from([1, HOUR]))
def test_a_scan_gives_the_living_branch_or_asks_for_a_list(tmp_path_factory, write, data, gap):
    run, branches, saved = tmp_path_factory.mktemp("run"), [], [0]
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.sampled_from(saved))
        steps = sorted(data.draw(st.sets(st.integers(start + 1, start + 12), min_size=1, max_size=3)))
        branches.append((start, steps))
        saved = [step for step in saved if step <= start] + steps
    living = train(write, run, branches, gap)
    try:
        assert steps_of(as_run(run)) == living
    except CdtrackError:
        # Only times that a copy could have given leave it open.
        assert gap == 1
        assert len(list(run.iterdir())) > len(living)


@pytest.mark.parametrize("order", [list, reversed, lambda files: random.Random(0).sample(files, len(files))])
def test_a_copy_of_one_branch_is_read_and_a_copy_of_two_needs_a_list(tmp_path, write, order):
    train(write, tmp_path / "logged", ROLLED_BACK[:1])
    for step in (10, 20, 30, 40):
        write(tmp_path / "unlogged", step, step * HOUR)
    train(write, tmp_path / "two", ROLLED_BACK)
    for name in ("logged", "unlogged"):
        copied(tmp_path / name, order)
        assert steps_of(as_run(tmp_path / name)) == [10, 20, 30, 40]
    copied(tmp_path / "two", order)
    with pytest.raises(CdtrackError, match="checkpoint-25 and checkpoint-30 have logged different losses"):
        steps_of(as_run(tmp_path / "two"))


def test_times_alone_ask_for_a_list_unless_the_log_vouches_for_the_order(tmp_path, write):
    for step, at in {100: 25 * HOUR, 200: 26 * HOUR, 300: HOUR}.items():
        write(tmp_path / "unlogged", step, at)
        write(tmp_path / "logged", step, at, {logged: float("nan") for logged in range(100, step + 1, 100)})
    with pytest.raises(CdtrackError, match=r"checkpoint-300 was written before checkpoint-100\. List"):
        steps_of(as_run(tmp_path / "unlogged"))
    assert steps_of(as_run(tmp_path / "logged")) == [100, 200, 300]
    write(tmp_path / "unlogged", 300, 27 * HOUR)
    (tmp_path / "unlogged/checkpoint-100/evaluation.json").write_text("{}")
    assert steps_of(as_run(tmp_path / "unlogged")) == [100, 200, 300]


def test_a_follower_that_sees_the_rollback_needs_no_log_and_remembers_it(tmp_path, write):
    run = as_run(tmp_path, live=True)
    for step in (10, 20, 30, 40):
        write(tmp_path, step, step * HOUR)
    steps_of(run)
    write(tmp_path, 25, 50 * HOUR)
    assert steps_of(run) == [10, 20, 25]
    for step in (10, 20):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    write(tmp_path, 45, 60 * HOUR)
    assert (steps_of(run), run.abandoned) == ([25, 45], ("checkpoint-30", "checkpoint-40"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("quick_garbage_collection")
def test_a_trainer_that_is_resumed_with_another_rate_leaves_its_first_branch(tmp_path):
    rows = [
        {"input_ids": list(range(5 + n, 13 + n)), "labels": list(range(5 + n, 13 + n))} for n in range(16)
    ]

    def trainer(rate, steps, every):
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            max_steps=steps,
            save_steps=every,
            logging_steps=1,
            learning_rate=rate,
            save_only_model=True,
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        return transformers.Trainer(
            tiny.model(), arguments, train_dataset=rows, processing_class=tiny.tokenizer()
        )

    trainer(1e-2, 6, 2).train()
    trainer(1e-3, 5, 2).train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    study = spec.load(path := tiny.write_study(tmp_path))
    model = pinning.find(path, study, study.models[0], lambda _: None).pin()
    assert ([checkpoint.step for checkpoint in model.checkpoints], model.abandoned) == (
        [2, 4, 5],
        ("checkpoint-6",),
    )
    assert model.logs_agree
