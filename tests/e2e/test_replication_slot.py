"""A job that captures a log never endangers its database."""

import json

import pytest

from harness.database import Database
from harness.project import Project

SLOT = "(SELECT slot_name FROM pg_replication_slots)"


@pytest.fixture
def shop(project: Project, postgres: Database) -> Project:
    postgres.execute(
        "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1), (2)",
        "CREATE TABLE stock (id int PRIMARY KEY); INSERT INTO stock VALUES (1)",
        "CREATE PUBLICATION lakemark FOR TABLE orders, stock",
    )
    project.capture(postgres)
    project.run()
    return project


def position(postgres: Database) -> int:
    query = "SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots"
    return int(postgres.execute(query)[0][0])


def test_doctor_gives_sql_that_works_and_publishes_no_table_without_a_key(
    project: Project, postgres: Database
) -> None:
    postgres.execute(
        'CREATE TABLE "Line ""Items""" (id int PRIMARY KEY)',
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent)",
        "CREATE TABLE nameless (id int PRIMARY KEY); ALTER TABLE nameless REPLICA IDENTITY NOTHING",
        "INSERT INTO child VALUES (1); INSERT INTO nameless VALUES (1)",
    )
    project.capture(postgres)
    postgres.execute(
        f"ALTER ROLE {postgres.reader} NOREPLICATION",
        f"REVOKE pg_read_all_data FROM {postgres.reader}",
    )
    assert "CREATE PUBLICATION" in project.run(exit_code=1)["error"]
    assert postgres.execute("SELECT * FROM pg_replication_slots") == []

    advice = project.cli("doctor", exit_code=1).stdout
    postgres.execute(advice.split("The database still needs:\n")[1])

    assert "public.child has no key" in advice
    postgres.execute("UPDATE child SET id = 2", "UPDATE nameless SET id = 2")
    project.capture(postgres, 'exclude_tables = ["child", "nameless"]')
    project.cli("doctor")
    project.run()
    assert project.tables() == ['Line "Items"', "parent"]
    assert project.table("parent").ids() == []


def test_the_slot_advances_while_its_tables_are_idle(shop: Project, postgres: Database) -> None:
    before, version = position(postgres), shop.table("orders").version()
    postgres.execute("CREATE SCHEMA other", "SELECT generate_series(1, 20000) INTO other.noise")
    assert shop.json("status")["jobs"][0]["slot"]["held_bytes"] > 500_000
    variables = {"LAKEMARK_CONFIG": str(shop.config), "LAKEMARK_STACK": "test"}
    shop.cli("suspend")
    tick = shop.sandbox.function("tick", **variables)
    tick.invoke({})
    [metrics] = [json.loads(line) for line in tick.process.stdout.splitlines() if "_aws" in line]
    assert metrics["WalHeldBytes"] > 500_000

    shop.run()

    assert position(postgres) > before + 500_000
    assert shop.table("orders").version() == version
    assert "of WAL" in shop.cli("status").stdout


def test_a_failing_table_holds_the_slot_and_stops_no_other(
    shop: Project, postgres: Database
) -> None:
    before, lake = position(postgres), shop.sandbox.home / "lake"
    (lake / "orders").rename(lake / "away")
    postgres.execute("INSERT INTO orders VALUES (3)", "INSERT INTO stock VALUES (2)")

    shop.run(exit_code=1)

    assert shop.table("stock").ids() == [1, 2]
    assert shop.json("slot")["held_by"] == ["shop.orders"]
    assert position(postgres) < before + 10_000
    (lake / "away").rename(lake / "orders")
    assert shop.run()["rows"]["written"] == 1
    assert shop.json("slot")["held_by"] == []


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (f"SELECT pg_drop_replication_slot({SLOT})", "is gone"),
        (f"SELECT pg_replication_slot_advance({SLOT}, pg_current_wal_lsn())", "someone else"),
        (
            "SELECT pg_drop_replication_slot(name), pg_create_logical_replication_slot(name, "
            f"'pgoutput') FROM {SLOT} s (name)",
            "someone else",
        ),
    ],
)
def test_a_lost_or_foreign_slot_stops_the_job_until_it_copies_again(
    shop: Project, postgres: Database, statement: str, words: str
) -> None:
    postgres.execute("DELETE FROM orders WHERE id = 1", statement, "INSERT INTO stock VALUES (2)")

    error = shop.run(exit_code=1)["error"]

    assert words in error
    assert "`lakemark recopy shop`" in error
    assert words in shop.cli("status").stdout
    assert shop.table("stock").ids() == [1]
    shop.cli("recopy", "shop", "--yes")
    postgres.execute("INSERT INTO stock VALUES (3)")
    shop.run()
    shop.assert_mirrors(postgres, "orders", "stock")


def test_a_slot_that_the_server_has_given_up(shop: Project, postgres: Database) -> None:
    postgres.execute("ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'", "SELECT pg_reload_conf()")
    try:
        for key in range(3, 6):
            postgres.execute(f"INSERT INTO orders VALUES ({key})", "SELECT pg_switch_wal()")
        postgres.execute("CHECKPOINT")
    finally:
        postgres.execute("ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()")

    assert "fell too far behind" in shop.run(exit_code=1)["error"]

    shop.cli("recopy", "--yes")
    shop.assert_mirrors(postgres, "orders")


def test_one_command_drops_the_slot_and_no_run_makes_another(
    shop: Project, postgres: Database
) -> None:
    shop.cli("slot", "--drop", "--dry-run")
    shop.cli("slot", "--drop", exit_code=2)
    assert position(postgres)

    shop.cli("slot", "--drop", "--yes")

    assert "was dropped" in shop.run(exit_code=1)["error"]
    assert postgres.execute("SELECT * FROM pg_replication_slots") == []


def test_a_table_that_is_rewound_or_reset_is_copied_again(
    shop: Project, postgres: Database
) -> None:
    first = shop.json("runs", "shop.orders")["runs"][0]["run_id"]
    postgres.execute("INSERT INTO orders VALUES (3)")
    shop.run()
    shop.cli("rewind", "shop.orders", "--to", first, "--yes")
    shop.cli("reset", "shop.stock", "--yes")

    shop.run()

    shop.assert_mirrors(postgres, "orders", "stock")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ('filter = "id > 1"', "only the key of a deleted row"),
        ('write_mode = "overwrite"', "keeps the current table"),
        ('bookmark_keys = ["id"]', 'needs `capture = "cursor"`'),
        ('overrides.orders.schedule = "every 1m"', "the same for a whole family"),
    ],
)
def test_options_that_would_give_a_wrong_table_are_refused(
    project: Project, postgres: Database, options: str, words: str
) -> None:
    project.capture(postgres, options)

    assert words in project.cli("check", exit_code=2).stderr
