"""`recover`, `renamed_from` and `moved_from`: a table outlives its ledger, name and source."""

import shutil

import pytest

from harness.data import csv_of
from harness.database import Database
from harness.job import Job, counts
from harness.lake import Lake, every_format
from harness.places import Folder
from harness.project import Project
from harness.repair import Warehouse
from stored_formats import FIXTURES, JOBS, copy

EAGER = 'compaction = { min_files = 2, min_age = "0s", retention = "0s" }'
UPSERT = 'write_mode = "upsert"\nprimary_key = ["id"]\ndelete_when = "op = \'d\'"'


@every_format
def test_the_next_run_loads_exactly_what_is_new(project: Project, table_format: str) -> None:
    lake = Lake(project, table_format, EAGER)
    first = lake.load("a.csv", "id\n1\n")["run_id"]
    project.put("skipped.csv", "id\n9\n")
    lake.do("skip", "--yes")
    lake.load("unloaded.csv", "id\n8\n")
    kept = lake.load("b.csv", "id\n2\n")["run_id"]
    lake.do("compact")
    lake.load("rewound.csv", "id\n3\n")
    lake.do("unload", "unloaded.csv", "--yes")
    lake.do("rewind", "--to", kept, "--yes")
    lake.lose_ledger()

    assert "lakemark recover t" in lake.refusal("run", exit_code=1)
    assert lake.do("recover", "--dry-run")["rebuilds"]
    assert "lakemark recover t" in lake.refusal("run", exit_code=1)
    assert lake.do("recover", "--yes")["rows"] == 2

    assert lake.load("c.csv", "id\n4\n")["files"] == counts(ingested=2, skipped=4)
    lake.assert_holds(1, 2, 3, 4)
    assert not lake.do("recover", "--yes")["rebuilds"]
    lake.do("rewind", "--to", first, "--yes")
    assert lake.rows("id") == [(1,)]


@pytest.mark.parametrize("later_runs", [1, 2])
@pytest.mark.parametrize("restored", [".lakemark", "lake/t"])
def test_a_restored_half_is_refused_and_then_recovered(
    project: Project, restored: str, later_runs: int
) -> None:
    lake = Lake(project)
    lake.load("0.csv", "id\n0\n")
    shutil.copytree(lake.home / restored, lake.home / "backup")
    for number in range(1, later_runs + 1):
        lake.load(f"{number}.csv", f"id\n{number}\n")
    shutil.rmtree(lake.home / restored)
    shutil.move(lake.home / "backup", lake.home / restored)

    project.put("new.csv", "id\n7\n")
    assert "lakemark recover t" in lake.refusal("run", exit_code=1)
    lake.do("recover", "--yes")
    lake.do("run")

    lake.assert_holds(*range(later_runs + 1), 7)


@every_format
def test_an_upsert_keeps_its_order_and_its_tombstones(project: Project, table_format: str) -> None:
    lake = Lake(project, table_format, f'{UPSERT}\norder_by = "v"')
    lake.load("a.csv", "id,v,op,note\n1,5,u,old\n2,5,u,old\n")
    lake.load("b.csv", "id,v,op,note\n2,6,d,\n")
    lake.load("c.csv", "id,v,op,note\n3,6,d,\n")
    lake.lose_ledger()
    lake.do("recover", "--yes")

    lake.load("d.csv", "id,v,op,note\n1,5,u,new\n2,4,u,late\n3,4,u,late\n")

    assert lake.rows("id", "note") == [(1, "new")]


def test_files_still_find_their_columns(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", "id,N,n,mail,junk\n1,upper,lower,m,0\n")
    lake.do("schema", "--rename", "mail=email", "--drop", "junk", "--yes")
    lake.lose_ledger()
    lake.do("recover", "--yes")

    lake.load("b.csv", "junk,mail,n,N,id\n0,m,lower,upper,2\n")

    expected = {"N": "upper", "n_2": "lower", "email": "m"}
    assert project.table("t").records() == [{"id": number, **expected} for number in (1, 2)]


def test_a_query_still_reads_its_source_under_the_same_types(project: Project) -> None:
    lake = Lake(project, options="sql = \"select id, 'x' || code as label from source\"")
    lake.load("a.csv", "id,code\n1,A1\n")
    lake.lose_ledger()
    lake.do("recover", "--yes")

    lake.load("b.csv", "id,code\n2,1.50\n")

    assert lake.rows("label") == [("xA1",), ("x1.50",)]


def test_a_cursor_goes_on_where_it_was(project: Project, postgres: Database) -> None:
    postgres.create()
    postgres.insert([1, 2])
    project.read_from(postgres, 'table = "orders"', target="lake/shop")
    project.run()
    postgres.insert([3])
    shutil.rmtree(project.sandbox.home / ".lakemark")

    project.cli("recover", "shop", "--yes")

    assert project.run()["rows"]["written"] == 1
    assert project.table("shop").ids() == [1, 2, 3]


@pytest.mark.parametrize("name", JOBS)
def test_what_the_first_release_stored_is_recovered(project: Project, name: str) -> None:
    copy(Folder(FIXTURES / "format-1/sqlite"), Folder(project.sandbox.home))
    for ledger in project.sandbox.home.rglob("ledger.sqlite*"):
        ledger.unlink()

    unknown = project.json("recover", name, "--yes")["unknown"]
    project.put("held.csv", "id,region,amount\n6,eu,6.5\n")

    assert any("first release" in sentence for sentence in unknown)
    assert project.json("run", name)["files"] == counts(ingested=1, skipped=3)
    assert project.json("verify", name)["rows"] == 5


def test_nothing_is_rebuilt_from_a_part(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", "id\n1\n")
    lake.lose_ledger()

    shutil.move(lake.home / "lake/t.lakemark", lake.home / "work")
    assert "lacks the manifests" in lake.refusal("recover", "--yes", exit_code=1)
    shutil.move(lake.home / "work", lake.home / "lake/t.lakemark")
    shutil.move(lake.home / "lake/t/_delta_log", lake.home / "log")
    assert "restore the table's log" in lake.refusal("recover", "--yes", exit_code=1)
    shutil.move(lake.home / "log", lake.home / "lake/t/_delta_log")

    lake.do("recover", "--yes")
    lake.assert_holds(1)


def test_a_job_moves_from_a_laptop_to_dynamodb(aws_job: Job) -> None:
    warehouse, laptop = Warehouse(aws_job), ["--state", "laptop"]
    aws_job.source.put("a.csv", csv_of([1]))
    aws_job.run(*laptop)

    warehouse.do("recover", "--yes")
    aws_job.source.put("b.csv", csv_of([2]))

    assert "has commits that its ledger lacks" in warehouse.refusal("run", *laptop)
    assert aws_job.run().files == counts(ingested=1, skipped=1)
    warehouse.assert_holds([1, 2])


def test_a_renamed_job_keeps_its_history_and_its_followers(project: Project) -> None:
    others = (
        '[jobs.copy]\nsource = "table:t"\ntarget = "lake/copy"\n'
        '[jobs.total]\nsql = "select count(*) as id from t"\ntarget = "lake/total"'
    )
    lake = Lake(project, options=others)
    project.put("a.csv", "id\n1\n")
    project.cli("run")
    project.put("b.csv", "id\n2\n")

    lake.configure("", name="orders")
    assert 'renamed_from = "t"' in project.cli("run", exit_code=1).stderr
    lake.configure(f'renamed_from = "t"\n{others}', name="orders")
    project.cli("run")

    assert len(project.json("runs", "orders")["runs"]) == 2
    assert [project.table(it).ids() for it in ("t", "copy", "total")] == [[1, 2], [1, 2], [2]]


def test_a_renamed_family_keeps_its_slot(project: Project, postgres: Database) -> None:
    postgres.create()
    postgres.insert([1])
    postgres.execute("CREATE PUBLICATION lakemark FOR ALL TABLES")
    project.capture(postgres)
    project.run()
    slot = project.json("slot", "shop")["name"]
    postgres.insert([2])

    renamed = '[jobs.store]\nrenamed_from = "shop"'
    project.configure(project.config.read_text().replace("[jobs.shop]", renamed))

    assert project.json("run", "store")["rows"]["written"] == 1
    assert project.json("slot", "store")["name"] == slot
    project.assert_mirrors(postgres, "orders")


def test_a_moved_source_keeps_its_bookmarks(project: Project) -> None:
    lake = Lake(project)
    project.put("skipped.csv", "id\n9\n")
    lake.do("skip", "--yes")
    lake.load("a.csv", "id\n1\n")
    shutil.copytree(lake.home / "in", lake.home / "new", copy_function=shutil.copy)
    (lake.home / "new/b.csv").write_text("id\n2\n")

    lake.configure('moved_from = "inn"', source="new")
    assert "such as in/" in lake.refusal("run")
    lake.configure('moved_from = "in"', source="new")

    assert lake.do("run")["files"] == counts(ingested=1, skipped=2)
    lake.assert_holds(1, 2)


@every_format
def test_a_file_whose_rows_left_in_two_commits_stays_unloaded(
    project: Project, table_format: str
) -> None:
    lake = Lake(project, table_format, EAGER)
    lake.load("a.csv", "id\n1\n2\n")
    lake.do("erase", "id=1", "--yes")
    lake.do("unload", "a.csv", "--yes")
    lake.load("b.csv", "id\n3\n4\n")
    lake.do("erase", "id=4", "--yes")
    lake.lose_ledger()

    lake.do("recover", "--yes")

    assert lake.do("run")["files"] == counts(skipped=2)
    lake.assert_holds(3)


@pytest.mark.parametrize("table_format", ["delta", "iceberg"])
def test_the_advice_for_a_lost_work_folder_leads_to_a_sound_table(
    project: Project, table_format: str
) -> None:
    lake = Lake(project, table_format)
    lake.load("a.csv", "id\n1\n2\n")
    shutil.rmtree(lake.home / "lake/t.lakemark")

    assert "`lakemark recover t --force`" in lake.refusal("unload", "a.csv", "--yes", exit_code=1)
    assert "`lakemark reset t --force`" in " ".join(
        lake.do("recover", "--force", "--yes")["unknown"]
    )
    assert "manifest was lost" in lake.refusal("reset", "--yes", exit_code=1)
    assert lake.do("reset", "--force", "--yes")["rows"] == 2
    lake.do("run")

    lake.assert_holds(1, 2)
