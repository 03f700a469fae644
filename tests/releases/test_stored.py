"""What a release stored opens whole, and its study files give the same cells and the same numbers."""

import re

import pandas as pd
import pytest

import cdtrack as package
from cdtrack.db.statement import execute
from cdtrack.study.follow import Follower
from tests.support import audit, tiny
from tests.support.frames import comparable
from tests.support.releases import RECORDS, recorded

V010, V030 = RECORDS / "3c3d8f6", RECORDS / "ca3f991"
# The finished studies whose results were right. Each release also has some with results that are retracted since.
RIGHT = {
    V010: ["causal", "masked"],
    V030: ["causal", "masked", "task", "sites", "kept", "sparse", "many-documents", "few-documents"],
}
UNFINISHED = ["failed", "open", "live"]
OTHERS = {V010: ["rounded"], V030: ["rotated"]}

COORDINATES = ["study", "model", "checkpoint", "layer", "method", "objective", "penalty", "seed"]
AXES = ["task", "site", "positions", "series_k"]
# Each database has its own.
IDS = ["cell_id", "dictionary_id", "series_id", "condition_id", "mlflow_run_id"]
# The upgrade corrects intervals that were too narrow, and what is read from it changes with it.
INTERVALS = re.compile(r"(?!paper_).*_(se|low|high)|against_shuffled|weak_site")
# Its rows are advice, and no results.
ADVICE = "study_warnings"
# Their verdicts follow safer rules than the releases' did.
JUDGED = ("onset", "task_onset", "task_onset_at")


def only(release):
    return pytest.mark.parametrize("release", [release], ids=[release.name])


def states(db, study):
    return dict(db.view("cell_status", study).state.value_counts())


def hashes(db, studies):
    columns = ", ".join(f"g.{name}" for name in [*COORDINATES, "task", "site", "positions"])
    query = (
        f"SELECT {columns}, identity FROM cell_status g JOIN cells c ON c.id = cell_id WHERE study = ANY(%s)"
    )
    return set(db.query(query, [list(studies)]).fillna("").itertuples(index=False))


def assert_same_rows(actual, expected, name, keys=None, leave_out=(), rtol=1e-9, atol=1e-15):
    columns = [column for column in expected if column not in leave_out and not INTERVALS.fullmatch(column)]
    actual, expected = (comparable(frame[columns], keys or columns) for frame in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=rtol, atol=atol, obj=name)


def rows_without_intervals(stored, view):
    """Each row's columns are all there, in their order, but those of intervals have no values."""
    rows = [row for (row,) in stored.execute(f"SELECT to_json(t) FROM {view} t ORDER BY t")]
    return [[(name, None if INTERVALS.fullmatch(name) else row[name]) for name in row] for row in rows]


def test_every_view_and_function_gives_the_rows_that_it_gave(release, stored, upgraded):
    empty = []
    for name, view in stored.views().items():
        if name == ADVICE:
            continue
        expected = recorded(view, RIGHT[release] + UNFINISHED + OTHERS[release])
        if expected.empty:
            empty.append(name)
            continue
        studies = {"study": list(set(expected.study))} if "study" in expected else {}
        actual = upgraded.view(name, **studies, **view["arguments"])
        if name in JUDGED:
            assert [column for column in actual if column in expected] == list(expected)
            assert (actual.verdict == "onset").sum() <= (expected.verdict == "onset").sum()
            expected = expected[
                [
                    column
                    for column in (*COORDINATES[:2], "layer", "method", "seed", *AXES)
                    if column in expected
                ]
            ]
        assert_same_rows(actual, expected, name)
    assert empty == {V010: [], V030: ["fisher_comparison"]}[release]


def test_its_upgraded_schema_equals_a_new_one(upgraded, database):
    definitions = """
        SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default)
        FROM information_schema.columns WHERE table_schema = 'cdtrack'
        UNION ALL SELECT conrelid::regclass || pg_get_constraintdef(oid) FROM pg_constraint
        WHERE connamespace = 'cdtrack'::regnamespace AND contype <> 't'
        UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'cdtrack'
        UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc
        WHERE pronamespace = 'cdtrack'::regnamespace AND prokind = 'f'
        UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal"""
    new = set(audit.rows(database, definitions))
    assert len(new) > 1000
    assert set(audit.rows(upgraded.engine, definitions)) == new


def test_every_stored_measure_stands_or_is_kept_as_withdrawn(stored, upgraded):
    """Retracted results and intervals included."""
    before = recorded(stored.views()["cell_results"]).drop_duplicates("cell_id").set_index("cell_id")
    assert set(upgraded.view("cell_results").cell_id) == set(before.index)
    now = upgraded.query("SELECT * FROM results LEFT JOIN task_results USING (cell_id)").set_index("cell_id")
    withdrawn = upgraded.query("SELECT * FROM withdrawn_measures")
    for row in withdrawn[withdrawn.measure.isin(now.columns)].itertuples():
        now.loc[row.cell_id, row.measure] = row.value
    measures = [name for name in before.select_dtypes(float) if name in now]
    assert {"kl", "kl_low", "nmse", "soft_occupancy"} <= set(measures)
    pd.testing.assert_frame_equal(
        now.loc[before.index, measures].astype(float), before[measures], check_exact=True
    )


@only(V010)
def test_a_users_own_views_keep_their_columns_when_cdtracks_gain_some(stored, cdtrack):
    stored.execute(
        """CREATE VIEW public.mine AS SELECT * FROM cdtrack.operating_points WHERE study = 'causal';
           CREATE VIEW public.my_masks AS SELECT * FROM cdtrack.best_masks('causal', 'transfer', 0.9)"""
    )

    def read():
        return [rows_without_intervals(stored, f"public.{name}") for name in ("mine", "my_masks")]

    before = read()
    cdtrack("db", "upgrade")
    assert read() == before
    assert len(before[0]) == 8
    assert before[1]
    with package.connect() as db:
        assert [name for name in db.views().view if name.startswith("best_masks")] == ["best_masks"]


@only(V030)
def test_a_users_own_views_survive_with_their_comments_and_grants(stored, cdtrack):
    def read():
        # `sparsest` reads `points`, `onsets` reads a function, and `curves` is materialized.
        rows = [rows_without_intervals(stored, f"mine.{name}") for name in ("points", "sparsest", "curves")]
        return [*rows, [[name for name, _ in row] for row in rows_without_intervals(stored, "mine.onsets")]]

    before = read()
    assert all(before)
    cdtrack("db", "upgrade")
    assert read() == before
    assert stored.execute(
        """SELECT obj_description('mine.points'::regclass), has_table_privilege('released_reader', 'mine.points', 'SELECT'),
                  has_table_privilege('released_reader', 'mine.onsets', 'SELECT')"""
    ) == [("For the first figure.", True, False)]


def test_its_queries_answer_and_its_cells_open_verify_and_report(release, stored, upgraded, cdtrack):
    queries = re.findall(r"```sql\n(.*?)```", stored.text("cookbook.md"), re.S)
    answered = [len(upgraded.query(query.replace("'demo'", "'causal'"))) > 0 for query in queries]
    assert answered == [True] * 12

    audit.check(upgraded.engine)
    cells = upgraded.view("cell_results", RIGHT[release])
    for cell_id in {*cells.groupby("study").cell_id.max(), *cells.groupby("objective").cell_id.max()}:
        concepts = upgraded.view("concept_results", cell_id=cell_id).drop_duplicates("concept")
        assert upgraded.cell(cell_id).gates[concepts.concept].tolist() == concepts.gate.tolist()
        assert "agrees with the plain hook" in cdtrack("verify", cell_id).stdout
    cdtrack("report", "causal", "-o", stored.root / "report.html")
    assert "How many concepts are enough?" in (stored.root / "report.html").read_text()


@only(V010)
@pytest.mark.usefixtures("brief_fits")
def test_describe_adds_to_its_concepts_and_needs_a_checkpoint_only_for_their_tokens(
    stored, upgraded, cdtrack
):
    passages, cells = upgraded.view("strongest_passages"), upgraded.view("cell_results", retracted=None)
    assert upgraded.view("concept_summaries").empty
    # Dead concepts' gates have closed.
    assert (cells.live_concepts < cells.k).any()
    assert list(cells.live_occupancy) == pytest.approx(
        list(cells.soft_occupancy * cells.k / cells.live_concepts), abs=0.01
    )
    gone = stored.root / "larger"
    gone.rename(stored.root / "aside")
    assert "others have only what could be had" in cdtrack("describe", "--device", "cpu", status=1).stderr
    # It has also checked the token ids and the checkpoints that it read.
    assert "q_norm" in upgraded.view("cell_results", "extra").retracted[0]
    summaries, cells = upgraded.view("concept_summaries"), upgraded.view("cell_results")
    summaries = summaries[summaries.study != "extra"]
    assert set(summaries.dictionary_id) == set(
        cells.query("retracted.isna() and live_concepts > 0").dictionary_id
    )
    assert 0 < summaries.promoted.isna().mean() < 1

    (stored.root / "aside").rename(gone)
    cdtrack("describe", "--device", "cpu")
    assert upgraded.view("concept_summaries").query("study != 'extra'").promoted.notna().all()
    assert_same_rows(
        upgraded.view("strongest_passages"), passages.query("study != 'extra'"), "strongest_passages"
    )
    strongest = passages.query("place == 0 and code > 0").merge(summaries, on=["dictionary_id", "concept"])
    assert list(strongest.code) == list(strongest.highest)
    assert "No concept lacks anything" in cdtrack("describe").stdout


@pytest.mark.usefixtures("brief_fits")
def test_its_roles_go_on_with_their_work_and_may_do_no_more(stored, upgraded, cdtrack, monkeypatch):
    def act_as(kind):
        url = stored.url.update_query_dict({"options": f"-crole=released_{kind}"})
        monkeypatch.setenv("CDTRACK_DATABASE_URL", url.render_as_string())

    before = {study: states(upgraded, study) for study in ("open", "failed")}
    assert before == {
        "open": {"done": 24, "pending": 9, "paused": 12, "cancelled": 3},
        "failed": {"failed": 1},
    }

    act_as("reader")
    with package.connect() as db:
        for name, arguments in db.views()[["view", "arguments"]].itertuples(index=False):
            if not arguments:
                db.view(name)
        assert len(db.view("births", "causal", min_correlation=0.5)) > 0
    assert "permission denied" in cdtrack("resume", "open", status=1).stderr

    act_as("submitter")
    assert "belongs to" in cdtrack("resume", "open", status=1).stderr
    execute(
        upgraded.engine, "UPDATE cdtrack.studies SET owner_role = 'released_submitter' WHERE name = 'open'"
    )
    cdtrack("resume", "open")
    assert "0 added" in cdtrack("enqueue", stored.root / "open.toml", "--replace").stdout
    assert "permission denied" in cdtrack("work", "--drain", status=1).stderr

    act_as("worker")
    assert "permission denied" in cdtrack("pause", "open", status=1).stderr
    cdtrack("work", "--study", "open", "--max-cells", 4)
    assert states(upgraded, "open") == {"done": 28, "pending": 17, "cancelled": 3}
    assert states(upgraded, "failed") == {"failed": 1}


def test_enqueueing_the_same_files_adds_nothing(release, stored, upgraded):
    studies = [*RIGHT[release], *OTHERS[release], "failed", "open"]
    before = hashes(upgraded, studies), upgraded.view("cell_status")
    for study in studies:
        summary = upgraded.enqueue(stored.root / f"{study}.toml")
        assert (summary.added, summary.dropped) == (0, 0), study
    assert hashes(upgraded, studies) == before[0]
    assert upgraded.view("cell_status").equals(before[1])


@only(V030)
def test_enqueue_names_the_defaults_that_its_task_keeps(stored, upgraded, cdtrack):
    study = stored.root / "by-default.toml"
    study.write_text(re.sub(r"objectives = .*\n", "", (stored.root / "task.toml").read_text()))
    printed = cdtrack("enqueue", study, "--dry-run").stdout
    assert "Each task has the stages: concepts." in printed
    assert "objectives task, downstream, transfer;" in printed


@pytest.mark.usefixtures("brief_fits")
def test_a_run_that_it_followed_is_taken_up_again(stored, upgraded, cdtrack):
    assert states(upgraded, "live") == {"done": 1, "pending": 1}
    follower = Follower(upgraded.engine, stored.root / "live.toml")
    assert follower.poll().added == 0
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    tiny.save_checkpoint(stored.root / "live", 3, tiny.model(**shape))
    assert follower.poll().added == 1
    assert follower.end(0).added == 3
    cdtrack("work", "--drain", "--study", "live")
    assert states(upgraded, "live") == {"done": 6}


@only(V030)
def test_a_study_that_it_deleted_comes_back_with_its_results(stored, upgraded):
    upgraded.enqueue(stored.root / "deleted.toml")
    assert states(upgraded, "deleted") == {"done": 1}


def test_in_a_new_database_its_files_give_its_hashes_and_its_numbers(
    release, stored, upgraded, database, cdtrack, monkeypatch
):
    """A failure here means that a result has changed: undo that, or raise METHOD_VERSION."""
    monkeypatch.setenv("CDTRACK_HOME", str(stored.root / "new-home"))
    # As it would be if the release had enqueued them here.
    monkeypatch.setattr(
        "cdtrack.study.enqueue.with_its_defaults", lambda study, _: study.with_first_defaults()
    )
    fresh, studies, views = package.Database(database), RIGHT[release], stored.views()
    for study in studies:
        fresh.enqueue(stored.root / f"{study}.toml")
    assert hashes(fresh, studies) == hashes(upgraded, studies)

    # The rest would add time, and no other code.
    cdtrack("pause", "causal", "--model", "larger")
    cdtrack("pause", "causal", "--checkpoint", "checkpoint-20")
    cdtrack("pause", "causal", *{V010: ["--penalty", 0.05], V030: ["--layer", 1]}[release])
    cdtrack("work", "--drain")
    keys = COORDINATES + AXES * (release != V010)
    # An ICA that does not converge ends wherever rounding takes it, so the release itself differs between processors.
    wandering = fresh.query("SELECT id FROM dictionaries WHERE method = 'ica' AND NOT converged").id
    done = fresh.view("cell_results").loc[lambda cells: ~cells.dictionary_id.isin(wandering), keys]
    assert set(done.study) == set(studies)
    for name, own_keys in (("cell_results", keys), ("concept_results", [*keys, "concept"])):
        expected = recorded(views[name], studies).merge(done)
        assert_same_rows(fresh.view(name).merge(done), expected, name, own_keys, IDS, rtol=2e-3, atol=2e-5)


@only(V030)
def test_its_archive_gives_the_rows_that_the_study_gave(release, stored, database, cdtrack, monkeypatch):
    monkeypatch.setenv("CDTRACK_HOME", str(stored.root / "new-home"))
    cdtrack("import", release / "task.zip")
    db = package.Database(database)
    # The archive names another machine's folders.
    local = [*IDS, "checkpoint_location", "worker"]
    for name, view in stored.views().items():
        expected = recorded(view, ["task"])
        if name not in (ADVICE, *JUDGED) and "study" in expected and not expected.empty:
            assert_same_rows(db.view(name, "task", **view["arguments"]), expected, name, leave_out=local)
    for cell_id in db.view("cell_results").groupby(["method", "objective"]).cell_id.max():
        concepts = db.view("concept_results", cell_id=cell_id)
        assert db.cell(cell_id).gates[concepts.concept].tolist() == concepts.gate.tolist()
    assert db.enqueue(stored.root / "task.toml").added == 0
