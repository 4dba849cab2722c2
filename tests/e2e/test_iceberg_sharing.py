"""Iceberg tables that other engines write too, in a folder, in Glue and in a table bucket."""

import uuid
from typing import Any

import boto3
import pyarrow
import pytest
from pyiceberg.catalog.glue import GlueCatalog
from pyiceberg.table import StaticTable
from pyiceberg.types import StringType

from harness.iceberg import IcebergFolder, delete_by_position, tuples
from harness.job import NAME, Job
from harness.places import S3Prefix
from harness.project import Project

SHOP = """
[jobs.shop]
source = "in"
target = "lake/shop"
table_format = "iceberg"
compaction = { min_files = 2, min_age = "0s", retention = "0s" }
"""
READERS = """
[jobs.copy]
source = "table:{table}"
target = "lake/copy"
on_upstream_removal = "follow"
[jobs.total]
sql = "select sum(id) as id from shop"
target = "lake/total"
"""


def shop(project: Project, options: str = "") -> IcebergFolder:
    project.configure(SHOP + options)
    project.put("a.csv", "id,v\n1,a\n2,b\n3,c\n")
    project.put("b.csv", "id,v\n4,d\n5,e\n")
    project.cli("run")
    return IcebergFolder(project.sandbox.home / "lake/shop")


@pytest.mark.parametrize(
    "rewrite",
    [("compact",), ("unload", "b.csv", "--yes"), ("schema", "--retype", "id=integer", "--yes")],
)
def test_a_deleted_row_stays_out_of_every_rewrite(
    project: Project, rewrite: tuple[str, ...]
) -> None:
    table = shop(project)
    with table.edited() as theirs:
        delete_by_position(theirs, 2, 4)
    assert project.json("show", "shop")["count"] == 3
    assert project.json("sql", "select count(*) as n from shop")["rows"] == [{"n": 3}]

    project.cli(rewrite[0], "shop", *rewrite[1:])

    assert table.ids() == ([1, 3] if rewrite[0] == "unload" else [1, 3, 5])
    assert table.table().inspect.delete_files().num_rows == 0


def test_an_upsert_counts_rows_past_deleted_ones(project: Project) -> None:
    table = shop(project, 'write_mode = "upsert"\nprimary_key = ["id"]')
    with table.edited() as theirs:
        delete_by_position(theirs, 1, 2)
    project.put("c.csv", "id,v\n4,new\n")

    project.run()

    assert table.tuples("id", "v") == [(3, "c"), (4, "new"), (5, "e")]


def test_readers_follow_another_engines_deletes(project: Project) -> None:
    table = shop(project, READERS.format(table="lake/shop"))
    with table.edited() as theirs:
        delete_by_position(theirs, 2)

    project.cli("run")

    assert project.table("copy").ids() == [1, 3, 4, 5]
    assert project.table("total").ids() == [13]


def test_columns_are_found_by_their_ids(project: Project) -> None:
    table = shop(project)
    with table.edited() as theirs:
        theirs.update_schema().rename_column("v", "old").commit()
        theirs.update_schema().add_column("v", StringType()).commit()
    project.put("c.csv", "id,v\n6,f\n")
    project.configure(SHOP + READERS.format(table="shop"))
    project.cli("run")
    project.cli("compact", "shop")

    expected = [
        (1, "a", None),
        (2, "b", None),
        (3, "c", None),
        (4, "d", None),
        (5, "e", None),
        (6, None, "f"),
    ]
    assert table.tuples("id", "old", "v") == expected
    assert project.table("copy").tuples("id", "old", "v") == expected

    with table.edited() as theirs:
        theirs.update_schema().delete_column("old").commit()
    project.put("d.csv", "id,old\n7,g\n")
    project.run()
    project.cli("compact", "shop")
    assert table.tuples("id", "old", where="old IS NOT NULL") == [(7, "g")]


def test_equality_deletes_stop_the_job(project: Project) -> None:
    table = shop(project)
    with table.edited() as theirs:
        delete_by_position(theirs, 2, content=2)
    project.put("c.csv", "id\n6\n")

    assert "equality deletes" in project.cli("run", "shop", exit_code=1).stderr
    assert "equality deletes" in project.cli("show", "shop", exit_code=1).stderr


def file_io(emulator: str) -> dict[str, Any]:
    return {"s3.endpoint": emulator, "s3.region": "us-east-1"}


@pytest.fixture
def glue(emulator: str) -> tuple[GlueCatalog, str]:
    database = f"db{uuid.uuid4().hex}"
    catalog = GlueCatalog("glue", **{"glue.endpoint": emulator, **file_io(emulator)})
    catalog.create_namespace(database)
    return catalog, database


def test_a_table_moves_into_glue_and_is_shared_there(
    aws_job: Job, glue: tuple[GlueCatalog, str]
) -> None:
    catalog, database = glue
    aws_job.configure(table_format="iceberg")
    aws_job.source.put("a.csv", b"id\n1\n2\n")
    aws_job.run()
    aws_job.configure(glue_table=f"{database}.t")
    aws_job.source.put("b.csv", b"id\n3\n")
    aws_job.run()
    delete_by_position(catalog.load_table(f"{database}.t"), 2)
    aws_job.source.put("c.csv", b"id\n4\n")
    aws_job.run()

    aws_job.sandbox.lakemark("compact", NAME).expect(0)

    assert tuples(catalog.load_table(f"{database}.t"), "id") == [(1,), (3,), (4,)]


def test_another_teams_table_is_a_source_and_a_lookup(
    project: Project, emulator: str, lake: S3Prefix, glue: tuple[GlueCatalog, str]
) -> None:
    catalog, database = glue
    rows = pyarrow.table({"id": [1, 2], "city": ["Kyoto", "Oslo"]})
    theirs = catalog.create_table(f"{database}.t", rows.schema, lake.location + "t")
    theirs.update_spec().add_field("id", "bucket[2]").commit()
    theirs.append(rows)
    project.sandbox.environment["AWS_ENDPOINT_URL"] = emulator
    project.configure(
        f"""
        [jobs.copy]
        source = "table:glue:{database}.t"
        target = "lake/copy"
        [jobs.joined]
        source = "in"
        target = "lake/joined"
        sql = 'select id, city from source join "glue:{database}.t" using (id)'
        """
    )
    project.cli("run")
    theirs.append(pyarrow.table({"id": [3], "city": ["Lima"]}))
    project.put("a.csv", "id\n3\n")

    project.cli("run")

    assert project.table("copy").ids() == [1, 2, 3]
    assert project.table("joined").tuples("id", "city") == [(3, "Lima")]
    assert "belongs to a catalog" in project.cli("show", lake.location + "t", exit_code=1).stderr


def test_a_table_bucket_takes_lower_case_and_keeps_itself(project: Project, emulator: str) -> None:
    client = boto3.client("s3tables", endpoint_url=emulator)
    bucket = client.create_table_bucket(name=f"b{uuid.uuid4().hex}")["arn"]
    client.create_namespace(tableBucketARN=bucket, namespace=["sales"])
    project.sandbox.environment["AWS_ENDPOINT_URL"] = emulator
    options = 'work_folder = "work"\nwrite_mode = "upsert"\nprimary_key = ["Id"]'
    project.configure(SHOP.replace("lake/shop", f"{bucket}/sales/orders") + options)
    for name, text in [("a", "1,x\n2,y"), ("b", "2,z")]:
        project.put(f"{name}.csv", f"Id,Note\n{text}\n")
        project.run()

    assert project.json("compact", "shop")["files_removed"] == 0
    project.cli("verify")
    assert project.json("show", "shop")["columns"][0]["name"] == "Id"
    entry = client.get_table_metadata_location(
        tableBucketARN=bucket, namespace="sales", name="orders"
    )
    table = StaticTable.from_metadata(entry["metadataLocation"], file_io(emulator))
    assert tuples(table, "id", "note") == [(1, "x"), (2, "z")]


def test_a_follower_that_lags_behind_a_retype_reads_the_old_files(project: Project) -> None:
    follower = (
        '[jobs.copy]\nsource = "table:shop"\ntarget = "lake/copy"\non_upstream_removal = "skip"'
    )
    shop(project, follower)
    project.put("c.csv", "id,v\n6,f\n")
    project.run()
    project.cli("schema", "shop", "--retype", "id=integer", "--yes")

    project.cli("run", "copy")

    assert project.table("copy").ids() == [1, 2, 3, 4, 5, 6]


def test_a_rename_stops_a_follower_and_an_upsert(project: Project) -> None:
    follower = '[jobs.copy]\nsource = "table:shop"\ntarget = "lake/copy"'
    table = shop(project, f'write_mode = "upsert"\nprimary_key = ["id"]\n{follower}')
    with table.edited() as theirs:
        delete_by_position(theirs, 2)
        theirs.update_schema().rename_column("id", "k").commit()
    project.put("c.csv", "id,v\n1,new\n")

    assert "the table's key" in project.cli("run", "shop", exit_code=1).stderr
    assert "has renamed a column" in project.cli("run", "copy", exit_code=1).stderr


def test_a_rollback_past_a_retype_is_refused(project: Project) -> None:
    table = shop(project)
    project.configure(SHOP.replace('retention = "0s"', 'retention = "1d"'))
    before = table.table().snapshots()[-1].snapshot_id
    project.cli("schema", "shop", "--retype", "id=double", "--yes")
    with table.edited() as theirs:
        theirs.manage_snapshots().set_current_snapshot(before).commit()

    assert "rolled back" in project.cli("compact", "shop", exit_code=1).stderr


def test_only_the_finest_part_of_a_date_is_hidden(project: Project) -> None:
    table = shop(project, 'partition_by = ["year(_ingested_at)", "day(_ingested_at)"]')

    assert [str(field.transform) for field in table.table().spec().fields] == ["identity", "day"]


def test_doctor_finds_that_the_glue_database_is_missing(aws_job: Job) -> None:
    aws_job.configure(table_format="iceberg", glue_table="absent.t")

    assert "the Glue database absent" in aws_job.sandbox.lakemark("doctor").expect(1).stdout
