"""`capture = "log"`: tables that follow PostgreSQL's log."""

import random
import subprocess
import time

import pytest

from harness.database import Database
from harness.project import Project
from harness.servers import ADMIN, HOST, PASSWORD, program_path
from test_database_types import POSTGRES, SHARED

LONG = "repeat(md5(id::text), 300)"


@pytest.fixture
def shop(project: Project, postgres: Database) -> Project:
    """`orders` is copied. Its `doc` is stored apart from its row."""
    postgres.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, n int, doc text)",
        "ALTER TABLE orders ALTER doc SET STORAGE EXTERNAL",
        f"INSERT INTO orders SELECT id, id, {LONG} FROM generate_series(1, 5) id",
        "CREATE PUBLICATION lakemark FOR ALL TABLES",
    )
    project.capture(postgres)
    project.run()
    return project


def copies(project: Project, table: str = "orders") -> set[str]:
    """The batches whose copied rows the table has."""
    rows = project.table(table).tuples("_batch", "_sequence")
    return {batch for batch, rank in rows if rank.endswith(".0000000000")}


@pytest.mark.parametrize(
    "statements",
    [
        "DELETE FROM orders WHERE id < 3; INSERT INTO orders VALUES (1, 0, E'a\\tb\\\\N\\n')",
        "UPDATE orders SET n = 7 WHERE id < 3; UPDATE orders SET n = 8 WHERE id < 2",
        f"INSERT INTO orders SELECT id, 0, {LONG} FROM abs(9) id; "
        "UPDATE orders SET n = 1 WHERE id = 9",
        "UPDATE orders SET doc = 'short' WHERE id = 1; UPDATE orders SET id = 9 WHERE id = 1",
        "ALTER TABLE orders REPLICA IDENTITY FULL; UPDATE orders SET id = 9 WHERE id = 1",
        "ALTER TABLE orders ADD note text",
        "ALTER TABLE orders ADD note text; UPDATE orders SET note = 'x' WHERE id = 1",
        "BEGIN; DELETE FROM orders; ROLLBACK",
    ],
)
def test_changes_that_need_no_copy(shop: Project, postgres: Database, statements: str) -> None:
    before = copies(shop)
    postgres.execute(*statements.split("; "))

    assert shop.run()["warnings"] == []

    shop.assert_mirrors(postgres, "orders")
    assert copies(shop) == before
    shop.cli("verify", "shop")


@pytest.mark.parametrize(
    "statements",
    [
        "TRUNCATE orders; INSERT INTO orders VALUES (8, 8, 'x')",
        "UPDATE orders SET id = 9 WHERE id = 1",
        "ALTER TABLE orders ADD note text DEFAULT 'none'",
        "ALTER TABLE orders ADD chance float8 DEFAULT random()",
        "ALTER TABLE orders ALTER n TYPE text USING 'n' || n",
        "ALTER TABLE orders ALTER n TYPE int USING n * 2",
        "ALTER TABLE orders DROP n; ALTER TABLE orders ADD n date",
        "ALTER TABLE orders RENAME n TO m",
        "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (n)",
        "DROP TABLE orders; CREATE TABLE orders (code text PRIMARY KEY)",
        "DROP PUBLICATION lakemark; DELETE FROM orders WHERE id = 1; "
        "CREATE PUBLICATION lakemark FOR TABLE orders",
    ],
)
def test_changes_that_the_log_does_not_tell(
    shop: Project, postgres: Database, statements: str
) -> None:
    postgres.execute("UPDATE orders SET n = 0 WHERE id = 2", *statements.split("; "))

    shop.run()

    shop.assert_mirrors(postgres, "orders")
    postgres.execute("DELETE FROM orders WHERE ctid = (SELECT min(ctid) FROM orders)")
    shop.run()
    shop.assert_mirrors(postgres, "orders")
    shop.cli("verify", "shop")


def test_the_log_gives_the_values_that_a_copy_does(project: Project, postgres: Database) -> None:
    cases = SHARED + POSTGRES
    columns = ", ".join(f"c{n} {case[0]}" for n, case in enumerate(cases))
    postgres.execute("CREATE TYPE mood AS ENUM ('sad', 'glad')")
    postgres.create(f"id int PRIMARY KEY, {columns}")
    postgres.execute("CREATE PUBLICATION lakemark FOR TABLE orders")
    project.capture(postgres)
    for key in (1, 2):
        postgres.execute(f"INSERT INTO orders VALUES ({key}, {', '.join(it[1] for it in cases)})")
        assert project.run()["warnings"] == []

    for row in project.table("orders").records():
        assert [row[f"c{n}"] for n in range(len(cases))] == [case[2] for case in cases]
    assert len(copies(project)) == 1


@pytest.mark.parametrize("by_root", [False, True])
def test_a_partitioned_table_is_one_table(
    project: Project, postgres: Database, by_root: bool
) -> None:
    postgres.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF orders FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE mid (n int, id int PRIMARY KEY)",
        "ALTER TABLE orders ATTACH PARTITION mid FOR VALUES FROM (10) TO (20)",
        "INSERT INTO orders VALUES (1, 1), (2, 2), (11, 11)",
        "CREATE PUBLICATION lakemark FOR TABLE orders "
        f"WITH (publish_via_partition_root = {by_root})",
    )
    project.capture(postgres)
    project.run()
    first = copies(project)
    for statement in [
        "UPDATE orders SET id = 12 WHERE id = 2",
        "CREATE TABLE high PARTITION OF orders FOR VALUES FROM (20) TO (30)",
        "INSERT INTO orders VALUES (21, 21)",
    ]:
        postgres.execute(statement)
        project.run()
        project.assert_mirrors(postgres, "orders")
    assert copies(project) == first

    for statement in [
        "TRUNCATE low",
        "ALTER TABLE orders DETACH PARTITION mid",
        "ALTER TABLE orders ATTACH PARTITION mid FOR VALUES FROM (10) TO (20)",
        "ALTER TABLE orders ADD note text DEFAULT 'none'",
    ]:
        postgres.execute(statement)
        project.cli("run", "shop.orders")
        project.assert_mirrors(postgres, "orders")
    assert project.tables() == ["orders"]


def test_a_table_that_is_published_while_it_is_written_to(
    project: Project, postgres: Database
) -> None:
    postgres.create("id int PRIMARY KEY")
    postgres.execute("CREATE PUBLICATION lakemark FOR TABLE orders")
    project.capture(postgres)
    project.run()
    postgres.execute("CREATE TABLE later (id int PRIMARY KEY)")
    assert "ADD TABLE ONLY public.later" in project.run(exit_code=1)["error"]
    slow = postgres.begin()
    slow.execute("INSERT INTO later VALUES (1)")
    postgres.execute("ALTER PUBLICATION lakemark ADD TABLE later", "INSERT INTO later VALUES (2)")

    assert "has a writer that has not committed" in project.run()["warnings"][0]
    slow.execute("COMMIT")
    project.run()

    assert project.table("later").ids() == [1, 2]


def test_one_table_with_shaped_columns(project: Project, postgres: Database) -> None:
    postgres.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, day date, doc text, secret text, "
        "twice int GENERATED ALWAYS AS (id * 2) STORED)",
        "ALTER TABLE orders ALTER doc SET STORAGE EXTERNAL",
        f"INSERT INTO orders SELECT id, '2026-01-01', {LONG}, 's' FROM generate_series(1, 3) id",
        "CREATE PUBLICATION sales FOR TABLE orders",
    )
    postgres.allow_capture()
    project.sandbox.environment["KEY"] = "k" * 32
    options = """
        table = "orders"
        capture = "log"
        publication = "sales"
        rename = { id = "order_id" }
        drop = ["secret"]
        hash = ["doc"]
        hash_key = "env:KEY"
        partition_by = ["day"]
    """
    project.read_from(postgres, options, target="lake/orders")
    assert "lacks twice" in project.run()["warnings"][0]
    hashes = dict(project.table("orders").tuples("order_id", "doc"))
    postgres.execute("UPDATE orders SET day = day + id", "DELETE FROM orders WHERE id = 2")

    project.run()

    rows = project.table("orders").tuples("order_id", "day", "doc")
    assert [(id, day.day, doc) for id, day, doc in rows] == [(1, 2, hashes[1]), (3, 4, hashes[3])]
    assert not {"secret", "twice"} & set(project.table("orders").types())
    project.cli("verify")


def test_the_log_of_changes(project: Project, postgres: Database) -> None:
    postgres.create("id int PRIMARY KEY, n int, doc text")
    postgres.execute(
        "ALTER TABLE orders ALTER doc SET STORAGE EXTERNAL",
        f"INSERT INTO orders SELECT id, 1, {LONG} FROM abs(1) id",
        "CREATE PUBLICATION lakemark FOR TABLE orders",
    )
    project.capture(postgres, 'write_mode = "append"')
    project.run()
    postgres.execute(
        "UPDATE orders SET n = 2; INSERT INTO orders VALUES (2, 2)",
        "UPDATE orders SET id = 3 WHERE id = 2",
        "TRUNCATE orders",
    )

    assert project.run()["warnings"] == []

    rows = project.table("orders").tuples("_sequence", "_op", "id", "n", "_unchanged")
    assert [row[1:] for row in rows] == [
        ("copy", 1, 1, None),
        ("update", 1, 2, '["doc"]'),
        ("insert", 2, 2, None),
        ("delete", 2, None, None),
        ("insert", 3, 2, None),
        ("truncate", None, None, None),
    ]
    assert len(set(project.table("orders").tuples("_transaction", "_committed_at"))) == 4
    postgres.execute("INSERT INTO orders VALUES (4)", "ALTER TABLE orders ADD m int DEFAULT 1")
    assert "lakemark recopy shop.orders" in project.run()["warnings"][0]
    project.cli("recopy", "shop.orders", "--yes")
    assert project.table("orders").tuples("_sequence", "_op", "m")[-1][1:] == ("copy", 1)


def test_under_pgbench_with_kills_and_a_new_column(project: Project, postgres: Database) -> None:
    server = ["-h", HOST, "-p", str(postgres.server.port), "-U", ADMIN, postgres.name]
    pgbench, environment = str(program_path("pgbench")), {"PGPASSWORD": PASSWORD}
    subprocess.run([pgbench, "-i", *server], env=environment, check=True, capture_output=True)
    postgres.execute("CREATE PUBLICATION lakemark FOR ALL TABLES")
    project.capture(postgres, 'lease = "1s"')
    chance = random.Random(1)
    load = [pgbench, "-n", "-c", "3", "-R", "100", "-T", "600", *server]
    with subprocess.Popen(load, env=environment, stdout=subprocess.DEVNULL) as users:
        try:
            for attempt in range(16):
                if attempt == 8:
                    postgres.execute("ALTER TABLE pgbench_tellers ADD desk int DEFAULT 4")
                loader = project.sandbox.lakemark("run", "shop")
                if attempt % 5 == 4:
                    loader.expect(0)
                else:
                    time.sleep(chance.uniform(0.05, 2.5))
                    loader.kill()
            project.cli("verify", "shop")
        finally:
            users.kill()

    postgres.execute("LOCK TABLE pgbench_history; DELETE FROM pgbench_accounts WHERE aid < 100")
    project.run()

    project.assert_mirrors(postgres, "pgbench_accounts", "pgbench_branches", "pgbench_tellers")
    history = postgres.execute("SELECT tid, aid, delta FROM pgbench_history")
    assert project.table("pgbench_history").tuples("tid", "aid", "delta") == sorted(history)
    assert len(history) > 100
