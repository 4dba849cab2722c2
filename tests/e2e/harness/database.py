"""A test's own database on one of the servers, and a job that reads it."""

import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import psycopg
import pymysql

from harness.job import Job
from harness.servers import ADMIN, HOST, PASSWORD, Server


class Connection:
    """Commits each statement, unless a `BEGIN` came before it."""

    def __init__(self, server: Server, database: str) -> None:
        login: dict[str, Any] = {
            "host": HOST,
            "port": server.port,
            "user": ADMIN,
            "password": PASSWORD,
            "autocommit": True,
        }
        self._driver: Any = (
            psycopg.connect(**login, dbname=database, sslmode="disable", gssencmode="disable")
            if server.scheme == "postgres"
            else pymysql.connect(**login, database=database, ssl_disabled=True)
        )

    def execute(self, *statements: str) -> list[tuple[Any, ...]]:
        """The last statement's rows."""
        with self._driver.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def insert(self, ids: Iterable[int]) -> None:
        self.execute("INSERT INTO orders (id) VALUES " + ", ".join(f"({n})" for n in ids))

    def close(self) -> None:
        self._driver.close()


class Database(Connection):
    """Its reader may only select, and see which transactions are open."""

    def __init__(self, server: Server, cleanup: ExitStack) -> None:
        self.server = server
        self.is_postgres = server.scheme == "postgres"
        self.name = f"shop{uuid.uuid4().hex[:12]}"
        self.reader = f"{self.name}_reader"
        self._cleanup = cleanup
        password = PASSWORD.replace("'", "''")
        admin = Connection(server, "postgres" if self.is_postgres else "mysql")
        cleanup.callback(admin.close)
        admin.execute(f"CREATE DATABASE {self.name}")
        if self.is_postgres:
            # Each has hundreds of files, which a replica would copy.
            cleanup.callback(admin.execute, f"DROP DATABASE {self.name} WITH (FORCE)")
            admin.execute(
                f"CREATE USER {self.reader} PASSWORD '{password}'",
                f"GRANT pg_read_all_data, pg_read_all_stats TO {self.reader}",
            )
        else:
            admin.execute(
                f"CREATE USER {self.reader} IDENTIFIED BY '{password}'",
                f"GRANT SELECT ON {self.name}.* TO {self.reader}",
                f"GRANT PROCESS ON *.* TO {self.reader}",
            )
        super().__init__(server, self.name)
        cleanup.callback(self.close)

    def url(self, port: int | None = None) -> str:
        return f"{self.server.scheme}://{self.reader}@{HOST}:{port or self.server.port}/{self.name}"

    @property
    def timestamp(self) -> str:
        """The type of an instant."""
        return "timestamptz" if self.is_postgres else "timestamp(6)"

    def connect(self) -> Connection:
        connection = Connection(self.server, self.name)
        self._cleanup.callback(connection.close)
        return connection

    def begin(self) -> Connection:
        connection = self.connect()
        connection.execute("BEGIN")
        return connection

    def hide_transactions(self) -> None:
        self.execute(
            f"REVOKE pg_read_all_stats FROM {self.reader}"
            if self.is_postgres
            else f"REVOKE PROCESS ON *.* FROM {self.reader}"
        )

    def create(self, columns: str = "id bigint PRIMARY KEY") -> None:
        self.execute(f"CREATE TABLE orders ({columns})")

    def allow_capture(self) -> None:
        """Its slots are dropped at the end, since the server has room for few."""
        self.execute(f"ALTER ROLE {self.reader} REPLICATION")
        self._cleanup.callback(
            self.execute,
            "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots",
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots",
        )

    def feed(self, job: Job, **options: Any) -> Job:
        """Makes `orders` the job's source, unless the options name another table or a query."""
        job.sandbox.environment["DB_PASSWORD"] = PASSWORD
        defaults = {
            "source": self.url(),
            "password": "env:DB_PASSWORD",
            "tls_ca": str(self.server.authority),
        }
        job.configure(**defaults | ({} if "query" in options else {"table": "orders"}) | options)
        return job
