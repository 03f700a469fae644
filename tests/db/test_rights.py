import shutil
from dataclasses import replace

import pytest
import sqlalchemy as sa

from cdtrack.db import connection, migrate, query, queue, rights, sql_files, tables, workers
from cdtrack.db.statement import execute
from tests.support import logins, studies, synthetic, tiny

SMALL = synthetic.Study("small", (synthetic.Model("lm"),), methods=("svd",), pending=0.3)


def hand_over(server, database, owner):
    execute(server.admin, f"ALTER DATABASE {database.database} OWNER TO {owner.username}")
    execute(server.admin, f"REVOKE ALL ON DATABASE {database.database} FROM PUBLIC")


@pytest.fixture(scope="module")
def owned(server, cdtrack):
    """The URL of a hardened database's owner, who is no superuser and has made its schema."""
    empty = server.create("template0")
    owner = logins.create(empty, "owner")
    hand_over(server, empty, owner)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", logins.text(owner))
        cdtrack("db", "upgrade")
    yield owner
    server.drop(empty)


@pytest.fixture
def team(server, owned, monkeypatch, cdtrack):
    """A copy of that database. `team(kinds)` makes a member; `team.be(url)` logs in."""
    copy = server.copy(owned)
    owner = owned.set(database=copy.database)
    hand_over(server, copy, owner)

    def be(url):
        monkeypatch.setenv("CDTRACK_DATABASE_URL", logins.text(url))

    def member(*kinds, name="member", options=""):
        url = logins.create(copy, name, options)
        be(owner)
        if kinds:
            cdtrack("db", "grant", url.username, *kinds)
        return url

    member.be, member.owner, member.admin = be, owner, copy
    be(owner)
    yield member
    server.drop(copy)


def refused(engine, statement):
    try:
        with engine.connect() as open_:
            open_.exec_driver_sql(statement)
    except sa.exc.ProgrammingError as error:
        if error.orig.sqlstate == "42501":
            return True
        raise
    return False


def writes(table):
    updates = [f"UPDATE {table.fullname} SET {column.name} = DEFAULT WHERE false" for column in table.c]
    insert = f"INSERT INTO {table.fullname} SELECT * FROM {table.fullname} WHERE false"
    return insert, [
        *updates,
        f"DELETE FROM {table.fullname} WHERE false",
        f"TRUNCATE {table.fullname} CASCADE",
    ]


def test_every_table_has_decided_rights(database):
    held = {
        row[0] for row in execute(database, "SELECT tablename FROM pg_tables WHERE schemaname = 'cdtrack'")
    }
    assert {"cells", "results"} <= held
    assert held - set(rights.WRITES) == set(), (
        "Say in WRITES of cdtrack/db/rights.py who may write each table."
    )


def test_a_reader_reads_every_view_and_can_change_nothing(team, cdtrack):
    synthetic.load(connection.connect(), SMALL)
    team.be(team("reader"))
    engine = connection.connect()
    for (view,) in execute(engine, "SELECT viewname FROM pg_views WHERE schemaname = 'cdtrack'"):
        query.run(engine, f"SELECT * FROM {view} LIMIT 1")
    assert "small" in cdtrack("status").stdout
    assert "lm" in cdtrack("show", 1).stdout

    statements = [
        "CREATE TABLE cdtrack.mine ()",
        "CREATE TABLE public.mine ()",
        "DROP VIEW cdtrack.cell_status",
    ]
    statements += [
        "UPDATE cdtrack.alembic_version SET version_num = '0'",
        "SELECT setval('cdtrack.cells_id_seq', 1)",
    ]
    for table in tables.metadata.sorted_tables:
        insert, others = writes(table)
        statements += [insert, *others]
    assert [statement for statement in statements if not refused(engine, statement)] == []
    for command in (["pause", "small"], ["cancel", "small"], ["retry", "small"], ["priority", "small", 1]):
        assert "db grant" in cdtrack(*command, status=1).stderr
    assert "db grant" in cdtrack("launch", status=1).stderr


@pytest.mark.usefixtures("brief_fits")
def test_a_study_is_enqueued_steered_and_run_by_roles_that_can_each_do_only_their_part(
    team, cdtrack, tmp_path
):
    submitter, worker = team("submitter"), team("worker")
    study = tiny.write_study(tmp_path)
    team.be(worker)
    assert "db grant" in cdtrack("enqueue", study, status=1).stderr

    team.be(submitter)
    cdtrack("enqueue", study)
    cdtrack("enqueue", tiny.write_study(tmp_path, priority=2))
    for command in (["pause"], ["resume"], ["cancel", "--layer", 0], ["retry"], ["priority", 5]):
        cdtrack(command[0], "tiny", *command[1:])
    assert "db grant" in cdtrack("work", "--drain", "--device", "cpu", status=1).stderr

    team.be(worker)
    assert "db grant" in cdtrack("pause", "tiny", status=1).stderr
    cdtrack("work", "--drain", "--device", "cpu")
    engine = connection.connect()
    states = query.run(engine, "SELECT layer, state, count(*) FROM cell_status GROUP BY 1, 2 ORDER BY 1").rows
    assert states == [(0, "cancelled", 8), (2, "done", 8)]
    assert query.run(engine, "SELECT count(*) > 0 FROM matched_concepts").rows == [(True,)]

    for table in tables.metadata.sorted_tables:
        assert "tr0ub" not in str([tuple(row) for row in execute(engine, sa.select(table))])
    for member in map(connection.open_engine, (submitter, worker)):
        for table in (tables.results, tables.concept_scores, tables.dictionaries, tables.passages):
            assert all(refused(member, one) for one in writes(table)[1])
    assert refused(connection.open_engine(submitter), writes(tables.results)[0])


def test_a_submitter_changes_only_their_own_studies_and_not_the_store(team, cdtrack, tmp_path):
    ann, bo = team("submitter"), team("submitter")
    team.be(ann)
    cdtrack("enqueue", study := tiny.write_study(tmp_path))
    team.be(bo)
    for command in (["pause"], ["retry"], ["priority", 3], ["rename", "mine"], ["delete", "--yes"]):
        assert (
            "only that role or the schema's owner"
            in cdtrack(command[0], "tiny", *command[1:], status=1).stderr
        )
    assert "only that role" in cdtrack("enqueue", study, "--replace", status=1).stderr
    assert "Only the schema's owner" in cdtrack("db", "gc", "--yes", status=1).stderr
    for statement in (
        "UPDATE cdtrack.study_cells SET steering = 'paused'",
        "DELETE FROM cdtrack.study_models",
        "SELECT cdtrack.supersede(1)",
        "INSERT INTO cdtrack.stores (uri) VALUES ('http://mine')",
    ):
        assert refused(connection.open_engine(bo), statement)
    team.be(ann)
    cdtrack("rename", "tiny", "mine")
    cdtrack("delete", "mine", "--yes")
    team.be(bo)
    assert "only that role" in cdtrack("undelete", "mine", status=1).stderr
    team.be(ann)
    cdtrack("undelete", "mine")


def test_a_submitter_sets_their_own_results_aside_and_brings_them_back(team, cdtrack, tmp_path):
    ann, bo, fleet = team("submitter"), team("submitter"), team("worker")
    team.be(ann)
    cdtrack("enqueue", studies.write(tmp_path, "mine"))
    team.be(fleet)
    cdtrack(*studies.WORK)
    shutil.rmtree(tmp_path / "run/checkpoint-10")

    def set_aside():
        return len(execute(connection.open_engine(ann), "SELECT FROM cdtrack.set_aside_results"))

    team.be(ann)
    cdtrack("enqueue", studies.write(tmp_path, "mine", generation=1), "--set-aside")
    cdtrack("delete", "mine", "--yes")
    cdtrack("undelete", "mine")
    assert set_aside() == 1
    team.be(bo)
    assert "only that role" in cdtrack("delete", "mine", "--set-aside", "--yes", status=1).stderr
    team.be(ann)
    assert "2 already done" in cdtrack("enqueue", studies.write(tmp_path, "mine")).stdout
    cdtrack("enqueue", studies.write(tmp_path, "mine", generation=1), "--set-aside")
    cdtrack("delete", "mine", "--set-aside", "--yes")
    assert set_aside() == 0


def test_the_rights_cover_what_workers_and_submitters_do_when_things_go_wrong(team, cdtrack):
    synthetic.load(connection.connect(), replace(SMALL, pending=1))
    submitter, engine = team("submitter"), connection.open_engine(team("worker"))
    execute(connection.connect(), "UPDATE cdtrack.studies SET owner_role = :role", role=submitter.username)
    me = workers.register(engine, "cpu", {}, 0)

    def take():
        return queue.claim(engine, me, 0, queue.Scope(), limit=1)

    assert queue.fail(engine, take(), "No.", permanent=True) == 1
    assert queue.crash(engine, take(), "No.") == 1
    declined = take()
    for _ in range(2):
        workers.refuse(engine, me, declined[0].checkpoint_id, "Too large.")
    assert queue.release(engine, me, "declined", declined) == 1
    take()
    assert queue.reap(engine, 1000) == 1
    take()
    assert len(queue.renew(engine, me, 60)) == 1

    team.be(submitter)
    assert "1 cell retried" in cdtrack("retry", "small").stdout
    cdtrack("cancel", "small")
    assert queue.renew(engine, me, 60) == set()


def test_a_grant_replaces_the_one_before_and_takes_any_name(team, cdtrack):
    url = team("submitter", "worker", name='Zoë "x"; 100%s :y')
    assert cdtrack("db", "grant").stdout.splitlines()[2:] == [f"{url.username}  reader, submitter, worker"]
    cdtrack("db", "grant", url.username, "reader")
    assert refused(connection.open_engine(url), "UPDATE cdtrack.cells SET state = state")
    cdtrack("db", "grant", url.username, "none")
    team.be(url)
    assert "has no rights in this database" in cdtrack("status", status=1).stderr


def test_a_grant_that_could_not_hold_is_refused_or_warned_of(team, cdtrack):
    assert "There is no role 'nobody'" in cdtrack("db", "grant", "nobody", "reader", status=1).stderr
    for role in (team.owner.username, "cdtrack"):
        assert "no grant can limit it" in cdtrack("db", "grant", role, "reader", status=1).stderr
    cdtrack("db", "grant", "nobody", status=2)

    worker = team("worker")
    heir = team(options=f"IN ROLE {worker.username}")
    assert "can still write to: artifacts" in cdtrack("db", "grant", heir.username, "reader").stderr
    team.be(worker)
    assert "Only the schema's owner" in cdtrack("db", "grant", heir.username, "worker", status=1).stderr


@pytest.mark.parametrize("by", ["owner", "admin"])
def test_rights_reach_what_an_upgrade_adds_or_rebuilds(team, cdtrack, monkeypatch, tmp_path, by):
    reader, worker = team("reader"), team("worker")
    newest = migrate.revisions()[-1]
    monkeypatch.setattr(migrate, "FOLDER", shutil.copytree(migrate.FOLDER, tmp_path / "100% new"))
    monkeypatch.setitem(rights.WRITES, "later", {"worker": "INSERT"})
    (migrate.FOLDER / "versions" / "9000_later.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', '{newest}'\ndef upgrade():\n"
        "    op.execute('CREATE TABLE cdtrack.later (n int)')\n"
    )
    monkeypatch.setattr(sql_files, "FOLDER", shutil.copytree(sql_files.FOLDER, tmp_path / "sql"))
    sql_files.paths()["paper_comparison"].write_text(
        "CREATE OR REPLACE VIEW cdtrack.paper_comparison AS SELECT * FROM cdtrack.later"
    )
    team.be(worker)
    assert "The database is behind" in cdtrack("status", status=1).stderr
    assert "Only the schema's owner" in cdtrack("db", "upgrade", status=1).stderr
    team.be(getattr(team, by))
    cdtrack("db", "upgrade")

    execute(connection.open_engine(worker), "INSERT INTO cdtrack.later VALUES (7)")
    assert query.run(connection.open_engine(reader), "TABLE paper_comparison").rows == [(7,)]
    assert refused(connection.open_engine(reader), "INSERT INTO cdtrack.later VALUES (8)")
    assert not refused(connection.open_engine(team.owner), "ALTER TABLE cdtrack.later ADD m int")
