"""`verify` holds a table against its database, and mends what differs."""

import pytest

from harness.database import Database
from harness.project import Project

CREATE = "CREATE TABLE orders (id int PRIMARY KEY, n int)"
FILL = "INSERT INTO orders VALUES " + ", ".join(f"({n}, {n})" for n in range(1, 10))
# None of these is past the cursor.
UNSEEN = (
    "DELETE FROM orders WHERE id IN (2, 3)",
    "UPDATE orders SET n = NULL WHERE id = 5",
    "INSERT INTO orders VALUES (0, 0)",
)


@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_a_cursor_job_sees_deletes_and_mends_them(
    project: Project, database: Database, mode: str
) -> None:
    database.execute(CREATE, FILL)
    project.read_from(database, f'tables = ["*"]\nwrite_mode = "{mode}"\noverlap_rows = 1')
    project.run()
    database.execute(*UNSEEN, "INSERT INTO orders VALUES (10, 10)")
    untouched = project.table("orders").tuples("id", "_batch")[0]

    found = project.json("verify", "shop.orders", exit_code=1)

    differing = {"first": "0", "last": "5", "missing": 1, "unexpected": 2, "changed": 1}
    assert found["database"] == {"rows": 9, "in_flight": 1, "ranges": [differing]}
    assert "1 to add, 2 to delete" in project.cli("verify", "--mend", "--dry-run").stdout
    project.cli("verify", "shop", "--mend", "--yes")
    project.cli("verify", "shop")
    project.run()
    rows = database.execute("SELECT * FROM orders ORDER BY id")
    assert project.table("orders").tuples("id", "n") == rows
    assert untouched in project.table("orders").tuples("id", "_batch")


def test_an_archive_is_compared_only_when_asked(project: Project, postgres: Database) -> None:
    postgres.execute(CREATE, FILL)
    options = 'table = "orders"\nfilter = "m < 8"\nrename = { n = "m" }\noverlap_rows = 1'
    project.read_from(postgres, options, target="lake/orders")
    project.run()
    project.cli("verify", "--compare")
    postgres.execute("DELETE FROM orders WHERE id IN (1, 9)")

    assert "the database was not read" in project.cli("verify").stdout
    assert "key 1: 0 row(s) only in" in project.cli("verify", "--compare", exit_code=1).stdout


def test_a_mirror_of_a_log_is_mended_and_goes_on(project: Project, postgres: Database) -> None:
    postgres.execute(
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE TABLE orders (id int PRIMARY KEY, mood mood)",
        "CREATE TABLE notes (mood mood)",
        "INSERT INTO orders VALUES (1, 'sad'), (2, 'sad'), (3, 'glad')",
        "INSERT INTO notes VALUES ('sad'), ('sad'), ('glad')",
        "CREATE PUBLICATION lakemark FOR ALL TABLES",
    )
    project.capture(postgres)
    project.run()
    postgres.execute("DELETE FROM orders WHERE id = 2", "INSERT INTO notes VALUES ('glad')")
    assert "but for 1 key that the next run loads" in project.cli("verify").stdout
    postgres.execute("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")

    assert len(project.json("verify", exit_code=1)["failed"]) == 2
    project.cli("verify", "--mend", "--yes")

    assert project.run()["rows"]["written"] == 2
    project.assert_mirrors(postgres, "orders", "notes")


def test_a_mended_row_that_comes_back_is_loaded(project: Project, postgres: Database) -> None:
    postgres.execute(CREATE, FILL)
    project.read_from(postgres, 'tables = ["*"]')
    project.run()
    postgres.execute("DELETE FROM orders WHERE id = 9")
    project.cli("verify", "--mend", "--yes")
    postgres.execute("INSERT INTO orders VALUES (9, 9)")

    project.run()

    assert project.table("orders").ids() == list(range(1, 10))


def test_a_mirror_is_copied_anew_when_its_rows_would_be_stored_otherwise(
    project: Project, postgres: Database
) -> None:
    postgres.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, mail text, codes char(3)[])",
        "INSERT INTO orders VALUES (1, 'a@x', '{a}'), (2, 'b@x', '{b}')",
        "CREATE PUBLICATION lakemark FOR ALL TABLES",
    )
    project.capture(postgres, 'drop = ["mail"]')
    project.run()
    project.capture(postgres)
    postgres.execute("UPDATE orders SET codes = '{c}' WHERE id = 1")

    project.run()

    expected = [(1, "a@x", ["c  "]), (2, "b@x", ["b  "])]
    assert project.table("orders").tuples("id", "mail", "codes") == expected
