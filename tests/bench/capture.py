"""Times the capture of PostgreSQL's log into a large table, with the server on the same cores.

cargo build --release --bin lakemark
"$(scripts/venv tests/bench)/bin/python" tests/bench/capture.py [--rows 10000000]

Each case commits its changes, and then times one `lakemark run`, in which the server decodes them.
After each, the table's row count and sums are held against the server's.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import psycopg
from deltalake import DeltaTable

from database import ORDERS, TOTALS, url_of
from peers import HERE, RELEASE, measure
from workloads import CACHE, connect

sys.path.append(str(HERE.parent / "e2e"))
from harness.servers import ADMIN, HOST, PASSWORD, postgres

CONFIG = """
[jobs.shop]
source = "postgres://{user}@{address}"
tables = ["public.*"]
capture = "log"
password = "env:DB_PASSWORD"
tls = "disable"
target = "lake/{{table}}"
"""
# Of ten changes, eight update a row, one deletes and one inserts. A prime spreads the keys.
SCATTERED = """
    DO $$ BEGIN FOR n IN {first}..{first} + {changes} / 10 - 1 LOOP
        UPDATE orders SET quantity = quantity + 1, is_paid = true WHERE id = ANY (ARRAY(
            SELECT 1 + (n * 9::bigint + k) * 7919 % {rows} FROM generate_series(0, 7) k));
        DELETE FROM orders WHERE id = 1 + (n * 9::bigint + 8) * 7919 % {rows};
        INSERT INTO orders
            VALUES ({rows} + 1 + n, '2026-01-01Z', 'customer-new', 'JP', 1, 1, false, md5(n::text));
        COMMIT;
    END LOOP; END $$
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = parser.add_argument
    option("--binary", type=Path, default=RELEASE / "lakemark", help="default: the release build")
    option("--rows", type=int, default=10_000_000, help="default: 10000000")
    arguments = parser.parse_args()
    rows = arguments.rows
    cases = [
        ("The first copy", rows, None),
        *(
            (
                "Scattered, ten to a transaction",
                changes,
                SCATTERED.format(first=first, changes=changes, rows=rows),
            )
            for first, changes in [(0, rows // 10), (rows // 100, rows // 100)]
        ),
        ("One transaction", rows // 2, f"UPDATE orders SET amount = 1 WHERE id <= {rows // 2}"),
    ]

    CACHE.mkdir(parents=True, exist_ok=True)
    with postgres() as server, tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        address, config = f"{HOST}:{server.port}/postgres", Path(scratch) / "lakemark.toml"
        config.write_text(CONFIG.format(user=ADMIN, address=address), "utf-8")

        def timed(command: str, case: str, count: int) -> None:
            line = [str(arguments.binary), command, "--config", str(config)]
            seconds, cpu_seconds, peak = measure(line, {"DB_PASSWORD": PASSWORD})
            print(
                f"| {case} | {count:,} | {seconds:.1f} | {count / seconds:,.0f} "
                f"| {cpu_seconds:.1f} | {peak / 2**20:.0f} |",
                flush=True,
            )

        with psycopg.connect(url_of(address), autocommit=True) as admin:
            admin.execute("SET synchronous_commit = off")
            admin.execute(ORDERS.format(rows=rows).replace("UNLOGGED ", ""))
            admin.execute("ALTER TABLE orders ADD PRIMARY KEY (id)")
            admin.execute("CREATE PUBLICATION lakemark FOR TABLE orders")
            admin.execute("VACUUM ANALYZE orders")
            print(
                "| Case | Rows | Seconds | A second | CPU s | Peak MiB |\n|---|--:|--:|--:|--:|--:|"
            )
            for case, count, statement in cases:
                changed = admin.execute(statement).rowcount if statement else 0
                admin.execute("CHECKPOINT")
                timed("run", case, changed if changed > 0 else count)
                expected = admin.execute(f"SELECT {TOTALS} FROM orders").fetchall()
                with connect() as database:
                    files = DeltaTable(f"{scratch}/lake/orders").file_uris()
                    found = database.read_parquet(files).aggregate(TOTALS).fetchall()
                if found != expected:
                    sys.exit(f"the table's count and sums are {found}, and the server's {expected}")
            timed("verify", "`verify`", rows)


if __name__ == "__main__":
    main()
