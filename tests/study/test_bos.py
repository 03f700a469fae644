"""Sentence pairs on a run whose tokenizer adds no BOS, and which that token may throw off."""

import shutil

import pytest
import torch
from tokenizers import processors

import cdtrack as package
from cdtrack.study.follow import Follower
from cdtrack.study.tasks.bos_trials import Trial
from tests.support import mechanisms, tiny
from tests.support.planted import CUE

BOS = tiny.SPECIAL.index("[CLS]")
PAIRS = [
    {"good": f"{row['prompt']} {row['answer']}", "bad": f"{row['prompt']} {row['foil']}", "kind": "last"}
    for row in mechanisms.rows(64)
]
ACCURACY = "SELECT accuracy FROM task_curves ORDER BY task, step"
CHOICES = "SELECT task, bos FROM series JOIN conditions ON conditions.id = condition_id ORDER BY task"
ON_BOS = "SELECT sentence FROM findings WHERE strpos(sentence, 'BOS') > 0"


def tokenizer():
    plain = tiny.tokenizer()
    plain.backend_tokenizer.post_processor = processors.Sequence([])
    return plain


@torch.no_grad()
def model(has_learned=True, bos_misleads=True):
    """A head averages the words' cues. A BOS that misleads has one class's cue, and outweighs all words."""
    made = mechanisms.model({"0.0": 40.0 * has_learned})
    embedding = made.get_input_embeddings().weight
    embedding -= 0.98 * (embedding @ CUE).outer(CUE)
    if bos_misleads:
        embedding[BOS] = CUE
    return made


@torch.no_grad()
def accuracy(made, first):
    def log_p(sentence):
        ids = torch.tensor([first + tokenizer()(sentence).input_ids])
        return -made(ids, labels=ids).loss * (ids.shape[1] - 1)

    return sum(bool(log_p(pair["good"]) > log_p(pair["bad"])) for pair in PAIRS) / len(PAIRS)


@pytest.fixture
def folder(tmp_path):
    tokenizer().save_pretrained(tmp_path / "run")
    return tmp_path


@pytest.fixture
def train(folder):
    def add(step, run="run", **how):
        made = model(**how)
        made.get_output_embeddings().weight.data[0, 0] += step * 1e-6
        tiny.save_checkpoint(folder / run, step, made)

    return add


@pytest.fixture
def study(folder):
    """The keys of a study of the curve alone."""

    def keys(rows=PAIRS, **of_task):
        task = {
            "name": "pairs",
            "path": tiny.write_rows(folder / "pairs.jsonl", rows),
            "good": "good",
            "bad": "bad",
        }
        models = [{"name": "tiny", "path": "run"}]
        return {
            "data": False,
            "stages": ["behaviour"],
            "search": False,
            "tasks": [task | of_task],
            "models": models,
        }

    return keys


@pytest.fixture
def work(cdtrack):
    return lambda: cdtrack("work", "--drain", "--device", "cpu")


def test_a_run_that_bos_throws_off_is_scored_without_it_unless_the_study_says_otherwise(
    enqueue, study, train, work, sql
):
    assert (accuracy(model(), [BOS]), accuracy(model(), [])) == (0.5, 1)
    train(10)
    assert "right on 50% of 64 pairs after BOS, and on 100% without it, so" in enqueue(**study()).stderr
    work()
    assert sql(ACCURACY) == [1]
    assert sql(ON_BOS) == [
        "The sentences are scored without BOS, since a trial showed that this token lowers the accuracy."
    ]
    assert " 0 added" in enqueue(**study(PAIRS[::-1])).stdout

    assert "BOS" not in enqueue("--replace", **study(bos=True)).stderr
    work()
    assert (sql(ACCURACY), sql(ON_BOS)) == ([0.5], [])


def test_a_model_in_memory_gets_the_same_choice():
    done = package.analyze(
        model(),
        tokenizer(),
        task=PAIRS,
        good="good",
        bad="bad",
        stages=["behaviour"],
        device="cpu",
        progress=False,
    )
    assert list(done.curves.accuracy) == [1]


def test_a_run_that_bos_does_not_harm_keeps_it_without_a_word(enqueue, study, train):
    train(10, bos_misleads=False)
    said = enqueue("--dry-run", **study())
    assert "[CLS]|" in said.stdout
    assert "BOS" not in said.stderr


def test_a_run_that_cannot_be_tried_keeps_bos_with_a_warning(enqueue, study, train):
    train(10)
    said = enqueue("--dry-run", **study(PAIRS[:31]))
    assert "[CLS]|" in said.stdout
    assert "was not tried, since it takes 32" in said.stderr


def test_bos_is_not_in_question_where_the_study_or_the_tokenizer_decides(enqueue, folder, study, train):
    """With so few pairs, any doubt would be a warning."""
    train(10)
    assert "BOS" not in enqueue("--dry-run", **study(PAIRS[:31], bos=False)).stderr
    tiny.tokenizer().save_pretrained(folder / "run")
    assert "BOS" not in enqueue("--dry-run", **study(PAIRS[:31])).stderr


def test_a_run_that_has_not_learned_the_task_keeps_bos_with_a_warning(enqueue, study, train):
    train(10, has_learned=False)
    assert "That does not show whether BOS does harm, so it stays" in enqueue("--dry-run", **study()).stderr


def test_replicates_are_scored_alike_or_the_findings_say_that_they_are_not(
    enqueue, folder, study, train, work, sql
):
    train(10)
    train(10, "other", bos_misleads=False)
    keys = study()
    keys["models"].append({"name": "other", "path": "other", "tokenizer": "run", "replicate_of": "tiny"})
    assert "for other, the last checkpoint of tiny is right on 50%" in enqueue(**keys).stderr
    assert sql(CHOICES) == [("pairs", "omitted")] * 2
    work()
    assert len(sql(ON_BOS)) == 2
    sql("UPDATE series SET bos = NULL WHERE model = 'other'")
    assert "Only some of them are scored without BOS" in sql(ON_BOS)[-1]


def test_a_followed_run_loses_bos_when_the_harm_shows_and_never_gets_it_back(
    database, folder, study, train, work, sql
):
    def save(step, **how):
        train(step, **how)
        (folder / f"run/checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
        follower.poll()
        work()
        return sql(CHOICES)

    follower = Follower(database, tiny.write_study(folder, **study()))
    assert save(10, has_learned=False) == [("pairs", None)]
    assert save(20) == [("pairs", "omitted")]
    assert save(30, bos_misleads=False) == [("pairs", "omitted")]
    assert sql(ACCURACY) == [accuracy(model(has_learned=False), []), 1, 1]
    # Had step 10 been deleted before it was scored again, this would be all that is left of it.
    assert sql("SELECT step, reason FROM set_aside_cells") == [(10, "superseded")]


def test_bos_stays_where_leaving_it_out_would_lose_the_results_of_deleted_checkpoints(
    enqueue, folder, study, train, work, sql
):
    for step in (10, 20):
        train(step, bos_misleads=False)
    enqueue(**study())
    work()
    shutil.rmtree(folder / "run/checkpoint-10")
    train(30)
    assert "deleted checkpoints cannot be scored again" in enqueue(**study()).stderr
    work()
    assert sql(ACCURACY) == [1, 1, 0.5]
    assert sql(ON_BOS) == [
        "The sentences are scored after BOS, although a trial showed that this token may lower the accuracy."
    ]

    assert " 0 added" in enqueue(**study(name="renamed")).stdout
    enqueue("--replace", "--set-aside", **study(name="renamed", bos=False))
    assert " 0 added" in enqueue("--replace", **study(name="renamed")).stdout
    assert sql(ACCURACY) == [1, 1, 0.5]


def test_a_renamed_task_stays_without_bos_where_no_trial_can_be_made(enqueue, study, train, monkeypatch):
    train(10)
    enqueue(**study())
    monkeypatch.setattr("cdtrack.study.tasks.bos_trials._MOST_WEIGHTS", 0)
    assert " 0 added" in enqueue(**study(name="renamed")).stdout
    assert "not tried, since the model is too large" in enqueue("--replace", **study(PAIRS[1:])).stderr


def test_a_choice_is_not_passed_on_to_another_run_of_the_same_name(enqueue, folder, study, train, sql):
    train(10)
    enqueue(**study())
    shutil.rmtree(folder / "run/checkpoint-10")
    train(10, bos_misleads=False)
    enqueue(**study())
    assert sql(CHOICES) == [("pairs", None)]


def test_a_suite_shares_one_trial_and_keeps_bos_for_pairs_that_differ_in_their_first_token(
    enqueue, study, train, sql
):
    def turned(pair):
        return {side: " ".join(pair[side].split()[::-1]) for side in ("good", "bad")} | {"kind": "first"}

    train(10)
    rows = [*map(turned, PAIRS), *PAIRS[:32], *(pair | {"kind": "other"} for pair in PAIRS[32:])]
    said = enqueue(**study(rows, split_by="kind")).stderr
    assert sql(CHOICES) == [("pairs/first", "harmful"), ("pairs/last", "omitted"), ("pairs/other", "omitted")]
    assert said.count("of 64 pairs after BOS, and on 100% without it, so") == 1
    assert "BOS stays, since most pairs of pairs/first differ" in said


@pytest.mark.parametrize(
    ("lost", "won", "wrong", "extra_loss", "is_of_suite", "shown"),
    [
        (0, 0, 0, 1, False, {"no_harm"}),
        (8, 0, 0, 1, False, {"no_harm"}),
        (9, 0, 0, 1, False, {"harm"}),
        (9, 0, 0, 1, True, {"harm", "much_harm"}),
        (20, 0, 0, 1, False, {"harm", "much_harm"}),
        (40, 20, 0, 1, True, set()),
        (100, 0, 0, 0.04, False, set()),
        (0, 0, 100, 0, False, set()),
        (0, 0, 100, -0.05, False, {"no_harm"}),
        (0, 100, 0, 1, False, {"no_harm"}),
    ],
)
def test_harm_must_be_clear_and_show_in_the_loss_too(lost, won, wrong, extra_loss, is_of_suite, shown):
    """Of 200 pairs, BOS makes `lost` wrong and `won` right, and `wrong` are wrong either way."""
    alike = [False] * wrong + [True] * (200 - lost - won - wrong)
    after_bos, alone = [False] * lost + [True] * won + alike, [True] * lost + [False] * won + alike
    trial = Trial("run", after_bos, alone, extra_loss, is_of_suite)
    assert {name for name in ("harm", "much_harm", "no_harm") if getattr(trial, f"shows_{name}")} == shown
