"""Fixtures: a fresh job for each test, on folders or on emulated S3 and DynamoDB."""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import boto3
import pytest

from harness import loopback, servers
from harness.database import Database
from harness.environment import EMULATOR_VARIABLE, environment_for
from harness.job import Job
from harness.ledger import DynamoLedger
from harness.pipeline import Pipeline
from harness.places import Folder, S3Prefix
from harness.project import Project
from harness.proxy import Proxy
from harness.sandbox import Sandbox


@pytest.fixture(scope="session")
def emulator() -> Iterator[str]:
    """The emulator's URL. boto3 and deltalake find it through the environment."""
    with ExitStack() as stack:
        url = os.environ.get(EMULATOR_VARIABLE)
        if not url:
            command = [sys.executable, str(Path(__file__).with_name("emulator.py"))]
            server = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            assert server.stdout
            url = server.stdout.readline().strip()
            assert url, "the emulator did not start"
        stack.enter_context(mock.patch.dict(os.environ, environment_for(url), clear=True))
        yield url


@pytest.fixture
def home(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Not `tmp_path`: that holds the test's name, whose words would then show up in messages."""
    path = tmp_path_factory.mktemp("case") / "home"
    path.mkdir()
    return path


@pytest.fixture
def cleanup() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def sandbox(home: Path, cleanup: ExitStack) -> Sandbox:
    """A machine with no AWS: any call to it is refused."""
    return Sandbox(home, cleanup.enter_context(loopback.refuse()), cleanup)


@pytest.fixture
def folder_job(sandbox: Sandbox) -> Job:
    source, target, state = (Folder(sandbox.home / name) for name in ("in", "lake", "state"))
    source.path.mkdir()
    return Job(sandbox, source, target, state)


@pytest.fixture
def project(sandbox: Sandbox) -> Project:
    return Project(sandbox)


@pytest.fixture
def proxy(emulator: str) -> Proxy:
    """Carries every request of `aws_job`'s processes, and none of the test's own."""
    return Proxy(emulator)


@pytest.fixture
def landing(emulator: str) -> S3Prefix:
    return _new_bucket("landing", "in/")


@pytest.fixture
def lake(emulator: str) -> S3Prefix:
    return _new_bucket("lake", "orders/")


@pytest.fixture
def ledger(emulator: str) -> DynamoLedger:
    table = DynamoLedger(boto3.client("dynamodb"), f"ledger-{uuid.uuid4().hex}")
    table.create()
    return table


@pytest.fixture
def aws_job(
    home: Path,
    cleanup: ExitStack,
    proxy: Proxy,
    landing: S3Prefix,
    lake: S3Prefix,
    ledger: DynamoLedger,
) -> Job:
    endpoint = cleanup.enter_context(loopback.serve(proxy.respond))
    return Job(Sandbox(home, endpoint, cleanup), landing, lake, ledger)


@pytest.fixture(params=["folder", "aws"])
def job(request: pytest.FixtureRequest) -> Job:
    chosen: Job = request.getfixturevalue(f"{request.param}_job")
    return chosen


@pytest.fixture
def local(folder_job: Job) -> Pipeline:
    return Pipeline(folder_job)


@pytest.fixture(scope="session")
def postgres_server() -> Iterator[servers.Server]:
    with servers.postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server() -> Iterator[servers.Server]:
    with servers.mariadb() as server:
        yield server


@pytest.fixture
def postgres(postgres_server: servers.Server, cleanup: ExitStack) -> Database:
    return Database(postgres_server, cleanup)


@pytest.fixture
def mariadb(mariadb_server: servers.Server, cleanup: ExitStack) -> Database:
    return Database(mariadb_server, cleanup)


@pytest.fixture(params=["postgres", "mariadb"])
def database(request: pytest.FixtureRequest) -> Database:
    chosen: Database = request.getfixturevalue(request.param)
    return chosen


def _new_bucket(role: str, prefix: str) -> S3Prefix:
    place = S3Prefix(boto3.client("s3"), f"{role}-{uuid.uuid4().hex}", prefix)
    place.s3.create_bucket(Bucket=place.bucket)
    return place
