"""`schema`, `repartition` and `reload`: a table outlives its first design."""

import json
from datetime import date

import boto3
import pyarrow
import pytest

from harness.iceberg import IcebergFolder
from harness.job import Job
from harness.lake import Lake, every_format
from harness.project import Project
from harness.repair import Warehouse, parquet_of

DAYS = "id,k,at\n1,a,2026-10-17T10:00:00Z\n2,b,2026-10-18T10:00:00Z\n"


def line(**record: object) -> str:
    return json.dumps(record) + "\n"


@every_format
def test_columns_and_nested_fields_change_together(project: Project, table_format: str) -> None:
    lake = Lake(project, table_format, "max_rescued = 1.0")
    lake.load("a.json", line(id=1, mail="m", junk=0, items=[{"price": 1, "n": 1, "old": 1}]))
    lake.load("b.json", line(id=2, junk="x", items=[{"price": 2}, {"price": 2.5, "old": "x"}]))
    changes = ["--rename", "mail=email", "--drop", "junk", "--retype", "items[].price=double"]
    changes += ["--rename", "items[].n=count", "--drop", "items.old"]

    foretold, done = lake.do("schema", *changes, "--dry-run"), lake.do("schema", *changes, "--yes")
    lake.load("c.json", line(id=3, mail="n", junk=1, items=[{"price": 3.5, "n": 3, "old": 1}]))
    items = [[{"count": 4, "old": 1}]]
    project.source.put("d.parquet", parquet_of(id=[4], email=["o"], junk=[1], items=items))
    lake.do("run")

    assert foretold["restored"] == done["restored"] == 1
    assert lake.rows("email", "items", "_rescued") == [
        ("m", [{"price": 1, "count": 1}], None),
        (None, [{"price": 2, "count": None}, {"price": 2.5, "count": None}], None),
        ("n", [{"price": 3.5, "count": 3}], None),
        ("o", [{"price": None, "count": 4}], None),
    ]
    assert not {"mail", "junk"} & lake.records()[0].keys()
    lake.assert_holds(1, 2, 3, 4)


def test_a_nested_value_that_no_longer_fits_is_rescued(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.json", line(id=1, items=[{"code": "7"}, {"code": "x"}]))

    assert lake.do("schema", "--retype", "items[].code=long", "--yes")["rescued"] == 1
    lake.do("schema", "--rename", "items=lines", "--yes")

    assert lake.rows("lines", "_rescued") == [
        ([{"code": 7}, {"code": None}], '{"lines[1].code":"x"}')
    ]


def test_a_retype_brings_a_dropped_column_back(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", "id,n\n1,1\n")
    lake.do("schema", "--drop", "n", "--yes")
    lake.do("schema", "--retype", "n=long", "--yes")

    lake.load("b.csv", "id,n\n2,2\n")

    assert lake.rows("n") == [(None,), (2,)]


def test_the_config_and_the_quarantine_follow_a_rename(project: Project) -> None:
    rule = 'expect = {{ big = {{ check = "cost > {}", action = "quarantine" }} }}'
    lake = Lake(project, options=rule.format(5))
    lake.load("a.csv", "id,cost,junk\n1,9,x\n2,3,x\n")
    lake.do("schema", "--rename", "cost=price", "--drop", "junk", "--yes")
    lake.load("b.csv", "id,price\n3,1\n")

    lake.configure(rule.format(2))
    lake.do("quarantine", "--replay")

    assert lake.rows("id", "price") == [(1, 9), (2, 3)]


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        ('partition_by = ["k"]', "--rename=k=kind", "lakemark repartition"),
        ('partition_by = ["day(at)"]', "--drop=at", "lakemark repartition"),
        ("filter = \"k <> 'z'\"", "--drop=k", "`filter`"),
        ('write_mode = "upsert"\nprimary_key = ["id"]', "--rename=id=key", "upsert"),
        ("", "--rename=k=ID", "already mean"),
        ("", "--rename=k=_batch", "cannot be a column's name"),
        ("", "--drop=kk", "has no column"),
    ],
)
def test_a_change_that_would_break_the_job_is_refused(
    project: Project, options: str, change: str, words: str
) -> None:
    lake = Lake(project, options=options)
    lake.load("a.csv", DAYS)

    assert words in lake.refusal("schema", change, "--yes")
    assert project.table("t").version() == 0


@every_format
def test_a_table_goes_from_one_partitioning_to_the_next(
    project: Project, table_format: str
) -> None:
    lake = Lake(project, table_format)
    lake.load("a.csv", DAYS)
    project.source.delete("a.csv")

    layouts = [(["k"], 2), (["day(at)"], 2), (["month(at)", "k"], 2), ([], 1)]
    for number, (columns, partitions) in enumerate(layouts, start=3):
        lake.configure(f"partition_by = {columns}")
        project.put(f"{number}.csv", f"id,k,at\n{number},a,2026-10-17T11:00:00Z\n")
        assert "lakemark repartition t" in lake.refusal("run")
        for flag in ("--dry-run", "--yes"):
            assert lake.do("repartition", flag)["partitions"] == partitions
        lake.do("run")

        assert lake.rows("k") == [("a",), ("b",), *[("a",)] * (number - 2)]
        lake.assert_holds(*range(1, number + 1))
        if columns == ["day(at)"] and table_format == "iceberg":
            later = "at >= '2026-10-18T00:00:00+00:00'"
            assert IcebergFolder(lake.home / "lake/t").tuples("id", where=later) == [(2,)]
        elif columns == ["day(at)"]:
            assert lake.rows("at_day")[1] == (date(2026, 10, 18),)
    assert not lake.do("repartition", "--yes")["rewrites"]


def test_a_value_that_names_no_folder_is_kept(project: Project) -> None:
    lake = Lake(project)
    project.source.put("a.parquet", parquet_of(id=[1, 2], k=pyarrow.array(["", "b"])))
    lake.do("run")
    lake.configure('partition_by = ["k"]')

    assert lake.do("repartition", "--yes")["rescued"] == 1
    assert lake.rows("k", "_rescued") == [(None, '{"k":""}'), ("b", None)]


def test_a_follower_passes_over_a_repartition(project: Project) -> None:
    follower = '[jobs.copy]\nsource = "table:t"\ntarget = "lake/copy"'
    lake = Lake(project, options=follower)
    project.put("a.csv", DAYS)
    project.cli("run")
    lake.configure(f'partition_by = ["k"]\n{follower}')
    lake.do("repartition", "--yes")

    project.put("b.csv", "id,k\n3,c\n")
    project.cli("run")

    assert project.table("copy").tuples("id", "k") == [(1, "a"), (2, "b"), (3, "c")]


def test_the_catalog_gets_the_new_partitions(aws_job: Job) -> None:
    glue, name = boto3.client("glue"), aws_job.target.location.split("/")[2].replace("-", "_")
    glue.create_database(DatabaseInput={"Name": name})
    warehouse = Warehouse(aws_job, "parquet", partition_by=["id"], glue_table=f"{name}.t")
    warehouse.load("a.csv", DAYS.encode())

    warehouse.configure(partition_by=["k"])
    warehouse.do("repartition", "--yes")

    keys = glue.get_table(DatabaseName=name, Name="t")["Table"]["PartitionKeys"]
    partitions = glue.get_partitions(DatabaseName=name, TableName="t")["Partitions"]
    assert [key["Name"] for key in keys] == ["k"]
    assert sorted(partition["Values"] for partition in partitions) == [["a"], ["b"]]


@every_format
def test_a_reload_replaces_what_it_can_and_names_the_rest(
    project: Project, table_format: str
) -> None:
    lake = Lake(project, table_format)
    for number, name in enumerate(["a.csv", "gone.csv", "changed.csv", "zero.csv"], start=1):
        lake.load(name, f"id,n\n{number},{0 if name == 'zero.csv' else 2}\n")
    project.source.delete("gone.csv")
    project.put("changed.csv", "id,n\n3,9\n")
    lake.configure('sql = "select id, 10 / n as n from source"\nwiden = true')
    assert "4 rows loaded under other options" in project.cli("status").stdout

    done = lake.do("reload", "--yes", exit_code=1)

    kept = {it["file"]: it["reason"] for it in done["kept"]}
    assert (kept.pop("in/gone.csv"), kept.pop("in/changed.csv")) == ("gone", "changed")
    assert "zero" in kept.pop("in/zero.csv")
    assert lake.rows("id", "n") == [(1, 5), (2, 2), (3, 2), (4, 0)]
    [status] = lake.do("status")["jobs"]
    assert (status["outdated_rows"], status["held"]) == (3, [])
    assert lake.do("explain", "zero.csv")["state"] == "loaded"


def test_a_reload_chooses_its_files_and_is_one_commit(project: Project) -> None:
    lake = Lake(project)
    lake.load("old/a.csv", "id\n1\n2\n")
    between = lake.load("old/b.csv", "id\n3\n4\n")["finished_at"]
    lake.configure('filter = "id % 2 = 0"')
    lake.load("new/c.csv", "id\n5\n6\n")

    def chosen(*arguments: str) -> list[str]:
        return [it["file"][-5] for it in lake.do("reload", *arguments, "--dry-run")["files"]]

    assert chosen("--prefix", "new/") == chosen("--since", between) == ["c"]
    assert chosen("--outdated") == chosen("--until", between) == ["a", "b"]
    assert chosen("old/b.csv") == ["b"]
    assert "is not loaded" in lake.refusal("reload", "old/z.csv", "--yes", exit_code=1)
    version = project.table("t").version()
    assert lake.do("reload", "--outdated", "--yes")["rows"] == 2

    assert project.table("t").version() == version + 1
    assert "other options" not in project.cli("status").stdout
    lake.assert_holds(2, 4, 6)


def test_an_upsert_is_reloaded_whole_and_in_its_order(project: Project) -> None:
    upsert = 'write_mode = "upsert"\nprimary_key = ["id"]'
    lake = Lake(project, options=upsert)
    for name, rows in [("c", "1,1\n2,1"), ("b", "1,2\n2,2"), ("a", "2,99")]:
        lake.load(f"{name}.csv", f"id,v\n{rows}\n")
    lake.configure(f'{upsert}\nfilter = "v < 50"')

    assert "all read again or none" in lake.refusal("reload", "a.csv", "--yes")
    lake.do("reload", "--yes")
    project.source.delete("b.csv")
    assert "b.csv (gone)" in lake.refusal("reload", "--yes", exit_code=1)

    assert lake.rows("id", "v") == [(1, 2), (2, 2)]
    lake.assert_holds(1, 2)


@pytest.mark.parametrize(
    "query", ["", 'sql = "select * from source"', 'sql = "select id, mail from source"']
)
def test_a_follower_stops_rather_than_lose_a_column_that_is_renamed_upstream(
    project: Project, query: str
) -> None:
    config = '[jobs.t]\nsource = "in"\ntarget = "lake/t"\n[jobs.f]\nsource = "table:t"\n'
    config += f'target = "lake/f"\non_upstream_removal = "follow"\n{query}\n'
    project.configure(config)
    project.put("a.csv", "id,mail,junk\n1,a@x,j\n")
    project.cli("run")
    project.cli("schema", "t", "--rename", "mail=email", "--yes")

    assert '`rename = { NEW_NAME = "mail" }`' in project.cli("run", "f", exit_code=1).stderr
    project.configure(config + 'rename = { email = "mail" }\n')
    project.cli("run")
    project.cli("schema", "t", "--drop", "junk", "--yes")
    if "id, mail" not in query:
        assert "`lakemark schema f --drop junk`" in project.cli("run", "f", exit_code=1).stderr
        project.cli("schema", "f", "--drop", "junk", "--yes")
    project.cli("run")

    assert project.table("f").tuples("id", "mail") == [(1, "a@x")]
