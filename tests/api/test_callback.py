"""`cdtrack.TrainerCallback`, in a real Trainer."""

import pytest
import transformers

import cdtrack
from tests.support import audit, services, tiny


def train(folder, callback):
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.tokenizer()(["ba be bi bo"] * 8).input_ids]
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        tiny.model(), arguments, train_dataset=rows, processing_class=tiny.tokenizer(), callbacks=callback
    )
    return trainer.train().global_step


@pytest.fixture
def study(tmp_path):
    model = {"name": "m", "path": "run", "layers": [1], "concepts": 4}
    return tiny.write_study(tmp_path, models=[model], objectives=["downstream", "transfer"])


@pytest.mark.usefixtures("quick_garbage_collection")
def test_each_checkpoint_is_enqueued_during_training_and_transfer_at_its_end(database, study, tmp_path):
    def cells():
        return audit.rows(database, "SELECT checkpoint, objective FROM cell_status ORDER BY 1, 2")

    class Waits(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                services.wait_until(lambda: cells() == [("checkpoint-2", "downstream")])

    assert train(tmp_path, [cdtrack.TrainerCallback(study), Waits()]) == 4
    assert cells() == [
        (f"checkpoint-{step}", objective) for step in (2, 4) for objective in ("downstream", "transfer")
    ]


@pytest.mark.parametrize("fault", ["study", "database"])
@pytest.mark.usefixtures("quick_garbage_collection")
def test_no_fault_stops_the_training_or_shows_a_password(database, study, tmp_path, caplog, fault):
    url = database.url.set(database="absent", password="hunter2").render_as_string(hide_password=False)
    callback = (
        cdtrack.TrainerCallback({"nmae": "s"}) if fault == "study" else cdtrack.TrainerCallback(study, url)
    )
    assert train(tmp_path, [callback]) == 4
    assert ("Did you mean 'name'" if fault == "study" else "absent") in caplog.text
    assert "has not enqueued the end of this run" in caplog.text
    assert "hunter2" not in caplog.text
