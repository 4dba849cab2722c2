"""One entry of the config for many folders, or for the tables of a database."""

import boto3
import pytest

from harness import events
from harness.database import Database
from harness.job import NAME, Job
from harness.process import wait_until
from harness.project import FOLDERS, Project
from harness.table import Table

BROKEN = 'id\n"1\n'


@pytest.fixture
def shop(project: Project) -> Project:
    project.configure(FOLDERS)
    project.put("orders/a.csv", "id\n1\n2\n")
    project.put("refunds/a.csv", "id\n7\n")
    return project


def test_new_folders_become_tables_and_a_bad_one_stops_no_other(shop: Project) -> None:
    shop.run()
    shop.put("stock/a.csv", "id\n9\n")
    shop.put("_tmp/a.csv", "id\n9\n")
    shop.put("loose.csv", "id\n9\n")
    shop.put("refunds/b.csv", "id\n8\n")
    (shop.sandbox.home / "lake/orders/_delta_log/00000000000000000000.json").unlink()

    run = shop.run(exit_code=1)

    assert run["error"].startswith("1 of 3 table(s) failed. shop.orders: ")
    assert "loose.csv" in run["warnings"][0]
    assert shop.tables() == ["orders", "refunds", "stock"]
    assert shop.table("refunds").ids() == [7, 8]


def test_overrides_and_exclusions(shop: Project) -> None:
    shop.put("orders/b.csv", "id\n2\n")
    shop.put("tmp_1/a.csv", "id\n2\n")
    overrides = """
        exclude_tables = ["tmp_*"]
        overrides.orders = { write_mode = "upsert", primary_key = ["id"] }
        overrides.refunds = { table_alias = "returns", constants = { kind = "back" } }
        overrides.ordres = { widen = true }
        [jobs.both]
        sql = "select count(*) as id from shop.orders, shop.returns"
        target = "lake/both"
    """
    shop.configure(FOLDERS + overrides)

    assert '"ordres" in `overrides` matches no table' in shop.cli("run").stderr

    assert shop.tables() == ["both", "orders", "returns"]
    assert shop.table("orders").ids() == [1, 2]
    assert shop.table("returns").tuples("id", "kind") == [(7, "back")]
    assert shop.table("both").ids() == [2]
    assert shop.json("check", "shop.returns")["jobs"][0]["resolved"]["target"] == "lake/returns"


def test_every_command_takes_a_family_or_a_member(shop: Project) -> None:
    assert len(shop.json("run", "shop", "--dry-run")["members"]) == 2
    shop.cli("run", "shop.refunds")
    assert shop.tables() == ["refunds"]
    first = shop.run()["run_id"]
    shop.put("orders/b.csv", "id\n3\n")
    shop.put("refunds/bad.csv", BROKEN)
    shop.run(exit_code=1)

    assert shop.json("explain", "shop", "orders/b.csv")["job"] == "shop.orders"
    assert shop.json("preview", "in/orders/b.csv", "--job", "shop")["count"] == 1
    assert shop.json("sql", "select sum(id) as n from shop.orders")["rows"] == [{"n": 6}]
    assert [one["count"] for one in shop.json("show", "shop")["members"]] == [3, 1]
    failed = shop.json("verify", "shop", exit_code=1)["failed"]
    assert failed == [{"job": "shop.refunds", "error": None}]
    shop.put("refunds/bad.csv", "id\n8\n")
    shop.cli("retry", "shop", "in/refunds/bad.csv")
    for command in ("schema", "compact", "doctor", "runs", "cancel", "suspend", "verify"):
        shop.cli(command, "shop")
    assert all(job["suspended"] for job in shop.json("status")["jobs"])
    shop.cli("resume", "shop")

    assert "--yes" in shop.cli("rewind", "shop", "--to", first, exit_code=2).stderr
    shop.cli("rewind", "shop", "--to", first, "--yes")
    shop.cli("unload", "shop", "orders/a.csv", "--yes")
    assert [shop.table(name).ids() for name in shop.tables()] == [[], [7]]
    assert "did you mean `shop.orders`" in shop.cli("run", "shop.order", exit_code=2).stderr


def test_a_large_family_is_summed_up(project: Project) -> None:
    project.configure(FOLDERS)
    for number in range(30):
        project.put(f"t{number}/a.csv", BROKEN if number == 17 else "id\n1\n")
    project.run(exit_code=1)

    lines = project.cli("status").stdout.splitlines()
    project.cli("report")

    assert [line.split("  ")[0] for line in lines[2:4]] == ["shop (30 tables)", "shop.t17"]
    assert len(lines) == 6
    assert len(project.cli("status", "--all").stdout.splitlines()) == 34
    assert len(project.json("status")["jobs"]) == 31
    page = (project.sandbox.home / "lakemark-report.html").read_text("utf-8")
    assert (page.count("<section id="), page.count("<td>shop.t")) == (2, 30)


def test_names_that_would_collide_are_refused(shop: Project) -> None:
    shop.run()
    for folder in ("Orders", "stock", "STOCK"):
        shop.put(f"{folder}/a.csv", "id\n5\n")

    error = shop.run(exit_code=1)["error"]

    assert error.startswith("3 of 5 table(s) failed")
    assert 'Orders: it would share the job name shop.Orders with the table "orders"' in error
    assert shop.tables() == ["orders", "refunds"]

    # A table that has left keeps its name, and so its bookmarks.
    advice = 'exclude_tables = ["orders", "STOCK"]\n'
    shop.configure(FOLDERS + advice)
    assert shop.run(exit_code=1)["error"].startswith("1 of 3")
    shop.configure(FOLDERS + advice + 'overrides.Orders.table_alias = "orders_new"')
    shop.run()
    assert shop.tables() == ["orders", "orders_new", "refunds", "stock"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FOLDERS.replace("lake/{table}", "lake"), "each table needs its own `target`"),
        (FOLDERS.replace("lake/", "in/lake/"), "inside the source"),
        (FOLDERS.replace("lake/", "lake/{schema}/"), "`source` needs it too"),
        (FOLDERS + 'overrides.a.source = "x"', "the same for a whole family"),
        (FOLDERS + 'overrides.a.write_mode = "upsert"', 'overrides."a": "upsert" needs'),
        (FOLDERS + '[jobs."shop.a"]\nsource = "a"\ntarget = "b"', "starts with a family's"),
        (FOLDERS + '[jobs.a]\nsource = "table:shop"\ntarget = "b"', "as shop.TABLE"),
    ],
)
def test_an_unsound_family_is_refused(project: Project, config: str, words: str) -> None:
    project.configure(config)

    assert words in project.cli("check", exit_code=2).stderr


def test_watch_loads_a_new_folder(shop: Project) -> None:
    watch = shop.sandbox.lakemark("watch")
    watch.wait_for_stderr("watching")

    shop.put("stock/a.csv", "id\n9\n")

    wait_until(lambda: watch.exited or "stock" in shop.tables(), "the new table")
    watch.terminate()
    shop.run()
    assert shop.table("stock").ids() == [9]


def test_a_first_event_makes_a_table_and_its_catalog_entry(aws_job: Job) -> None:
    glue, database = boto3.client("glue"), aws_job.state.location.split("-")[-1]
    glue.create_database(DatabaseInput={"Name": database})
    lake = aws_job.target.location
    aws_job.configure(
        source=aws_job.url("{schema}/{table}/"),
        target=lake + "{schema}/{table}/",
        glue_table=database + ".{schema}_{table}",
    )
    names = ["sales/Line Items/a.csv", "sales/line_items/a.csv", "hr/staff/a.csv"]
    for number, name in enumerate(names):
        aws_job.source.put(name, f"id\n{number}\n".encode())
    ingest = aws_job.function("ingest")

    messages = {f"m{n}": events.s3(aws_job.url(name)) for n, name in enumerate(names)}
    answer = ingest.invoke(events.sqs(**messages))

    assert answer["batchItemFailures"] == [{"itemIdentifier": "m1"}]
    assert Table(lake + "hr/staff/").ids() == [2]
    registered = glue.get_tables(DatabaseName=database)["TableList"]
    assert sorted(table["Name"] for table in registered) == ["hr_staff", "sales_line_items"]
    assert f"share the Glue table {database}.sales_line_items" in aws_job.refusal()
    assert aws_job.function("compact").invoke({})["compactions"][0]["job"] == NAME


def test_a_database_is_a_family_with_the_catalogs_keys(
    project: Project, database: Database
) -> None:
    quote = '"' if database.is_postgres else "`"
    for name in ("orders", f"{quote}../up #1{quote}", "secret_keys"):
        database.execute(
            f"CREATE TABLE {name} (id int PRIMARY KEY, n int)", f"INSERT INTO {name} VALUES (1, 1)"
        )
    options = 'tables = ["*"]\nexclude_tables = ["secret_*"]\nwrite_mode = "upsert"'
    project.read_from(database, options)
    project.run()
    database.execute(
        "UPDATE orders SET n = 2",
        "CREATE TABLE later (id int PRIMARY KEY)",
        "INSERT INTO later VALUES (5)",
        "CREATE TABLE keyless (id int)",
        f"DROP TABLE {quote}../up #1{quote}",
    )

    run = project.run(exit_code=1)

    assert run["error"].startswith("1 of 3 table(s) failed. shop.keyless: ")
    assert "no longer shows the table" in run["warnings"][0]
    assert project.tables() == ["%2E.%2Fup #1", "later", "orders"]
    assert project.table("orders").tuples("id", "n") == [(1, 2)]
    assert project.json("show", "shop...%2Fup %231")["count"] == 1
