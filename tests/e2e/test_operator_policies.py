"""The stack's policies for people allow what the CLI's commands call, and little else."""

import io
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import boto3
import pyarrow
import pyarrow.parquet
import pytest

from harness import events, loopback
from harness.data import broken, csv_of
from harness.deployment import Call, Deployment, refusal
from harness.job import NAME, Job
from harness.ledger import DynamoLedger
from harness.loopback import Reply, Request
from harness.pipeline import Pipeline
from harness.places import S3Prefix
from harness.process import Process, wait_until
from harness.proxy import Proxy, is_commit, is_data_upload
from harness.template import EVERYTHING, Stack, arn, listed, needs

READER, REPAIRER = "ReadOnlyPolicyArn", "RepairPolicyArn"
ATTACHED = {READER: [READER], REPAIRER: [READER, REPAIRER]}

# Every condition that adds a statement.
FULL = EVERYTHING | {"GlueDatabase": "lakemark"}

READS = {
    "dynamodb:GetItem",
    "dynamodb:BatchGetItem",
    "dynamodb:Query",
    "s3:ListBucket",
    "s3:GetObject",
    "s3:GetBucketNotification",
    "sqs:GetQueueAttributes",
    "events:ListRuleNamesByTarget",
    "events:DescribeRule",
    "lambda:ListEventSourceMappings",
    "glue:GetTable",
    "s3tables:GetTableMetadataLocation",
    "s3tables:GetTableData",
    "secretsmanager:GetSecretValue",
    "kms:Decrypt",
}


@pytest.fixture(params=[{}, EVERYTHING, FULL], ids=["defaults", "everything", "with a catalog"])
def stack(request: pytest.FixtureRequest) -> Stack:
    return Stack(**request.param)


def test_the_read_only_policy_allows_no_write(stack: Stack) -> None:
    assert stack.policy_grants(READER).keys() <= READS


def test_the_repairer_reaches_little_more_than_the_functions_do(stack: Stack) -> None:
    ingest = stack.grants("ingest")
    further = {
        action: arns - ingest.get(action, set())
        for action, arns in stack.policy_grants(READER, REPAIRER).items()
    }

    expected = {
        "s3:GetBucketNotification": {f"arn:aws:s3:::{stack.outputs['Source'].split('/')[2]}"},
        "sqs:GetQueueAttributes": {"<WorkQueue.Arn>", "<DeadLetterQueue.Arn>"},
        "sqs:ReceiveMessage": {"<DeadLetterQueue.Arn>"},
        "sqs:DeleteMessage": {"<DeadLetterQueue.Arn>"},
        "events:ListRuleNamesByTarget": {"*"},
        "events:DescribeRule": {"*"},
        "lambda:ListEventSourceMappings": {"*"},
    }
    if stack.holds("HasCatalog"):
        tables = ingest["glue:UpdateTable"]
        expected |= {"glue:GetPartitions": tables, "glue:BatchDeletePartition": tables}
    assert {action: arns for action, arns in further.items() if arns} == expected


@pytest.mark.parametrize("output", [READER, REPAIRER])
def test_a_policy_is_unnamed_and_attached_to_nobody(stack: Stack, output: str) -> None:
    reference = stack.outputs[output]

    # A name would demand CAPABILITY_NAMED_IAM of whoever deploys.
    assert stack[reference.strip("<>")].keys() == {"Description", "PolicyDocument"}
    assert reference not in json.dumps(stack.resources)


@pytest.mark.parametrize("output", [READER, REPAIRER])
def test_a_policy_has_room_for_as_many_secrets_as_a_parameter_holds(output: str) -> None:
    secrets = [arn("secretsmanager", f"secret:production/database-{n}-AbCdEf") for n in range(49)]
    assert len(",".join(secrets)) > 4000  # CloudFormation takes 4,096 bytes.
    document = Stack(**FULL | {"SecretArns": ",".join(secrets)}).policy(output)

    assert len(json.dumps(document, separators=(",", ":"))) <= 6144  # IAM's limit.


def test_keys_serve_only_through_the_services_that_hold_the_data() -> None:
    def uses(output: str) -> set[tuple[str, str, str]]:
        return {
            (key.rpartition("/")[2], action.removeprefix("kms:"), service.partition(".")[0])
            for statement in Stack(**FULL).policy(output)["Statement"]
            for action in listed(statement["Action"])
            if action.startswith("kms:")
            for key in listed(statement["Resource"])
            for service in statement["Condition"]["StringLike"]["kms:ViaService"]
        }

    assert uses(READER) == {
        *(("own", "Decrypt", service) for service in ("s3", "dynamodb")),
        *(("other", "Decrypt", service) for service in ("s3", "secretsmanager", "glue")),
    }
    assert uses(REPAIRER) - uses(READER) == {
        *(("own", "GenerateDataKey", service) for service in ("s3", "dynamodb")),
        *(("other", "GenerateDataKey", service) for service in ("s3", "sns", "glue")),
        ("other", "Decrypt", "sns"),
        ("other", "Encrypt", "glue"),
    }


class Operators:
    """Runs commands behind a proxy that refuses what the policy does not allow, as IAM does."""

    def __init__(
        self, job: Job, emulator: str, cleanup: ExitStack, kind: str, ledger: DynamoLedger
    ) -> None:
        assert isinstance(job.source, S3Prefix)
        assert isinstance(job.target, S3Prefix)
        self.deployment = Deployment(job, emulator, cleanup)
        self.deployment.wire_events()
        self.source, self.jobs = job.source, Pipeline(job)
        self.used: dict[str, set[str]] = {READER: set(), REPAIRER: set()}
        self.unavailable: Callable[[Call], bool] = lambda _: False
        """Calls that fail although they are allowed."""
        self._output = READER
        self._refused: list[tuple[str, str]] = []
        self._forward = Proxy(emulator).respond
        job.sandbox.environment["AWS_ENDPOINT_URL"] = cleanup.enter_context(
            loopback.serve(self._respond)
        )

        name = job.target.bucket.replace("-", "_")
        boto3.client("glue").create_database(DatabaseInput={"Name": name})
        secret = boto3.client("secretsmanager").create_secret(Name=name, SecretString="k" * 32)
        topic = boto3.client("sns").create_topic(Name=name)["TopicArn"]
        self.jobs.configure(
            NAME,
            partition_by=["day"],
            hash=["item"],
            hash_key=f"secretsmanager:{secret['ARN']}",
            notify=[{"sns": topic}, {"eventbridge": "default"}],
            expect={"positive": {"check": "id > 0", "action": "quarantine"}},
            compaction={"min_files": 2, "min_age": "0s", "retention": "0s"},
        )
        self._table_bucket = ""
        if kind == "table bucket":
            tables = boto3.client("s3tables")
            self._table_bucket = tables.create_table_bucket(name=job.target.bucket)["arn"]
            tables.create_namespace(tableBucketARN=self._table_bucket, namespace=["sales"])
            self.jobs.configure(
                NAME,
                table_format="iceberg",
                target=f"{self._table_bucket}/sales/{NAME}",
                work_folder=f"s3://{job.target.bucket}/{NAME}.lakemark/",
            )
        else:
            self.jobs.configure(NAME, table_format=kind, glue_table=f"{name}.{NAME}")

        stack = Stack(
            SourceBucket=job.source.bucket,
            SourcePrefix=job.source.prefix,
            LakeBucket=job.target.bucket,
            LedgerTable=ledger.name,
            GlueDatabase="" if self._table_bucket else name,
            TableBucketArn=self._table_bucket,
            SecretArns=secret["ARN"],
            TopicArns=topic,
            EventBusArns=arn("events", "event-bus/default"),
        )
        queues = {
            "<WorkQueue.Arn>": self.deployment.queue.arn,
            "<DeadLetterQueue.Arn>": self.deployment.dead_letters.arn,
        }
        self.grants = {
            output: {
                action: {queues.get(name, name) for name in names}
                for action, names in stack.policy_grants(*ATTACHED[output]).items()
            }
            for output in (READER, REPAIRER)
        }

    def read(self, *arguments: str, exit_code: int = 0) -> Any:
        return self._run(READER, arguments, exit_code)

    def repair(self, *arguments: str, exit_code: int = 0) -> Any:
        return self._run(REPAIRER, arguments, exit_code)

    def rehearse_and_repair(self, *arguments: str) -> Any:
        self.read(*arguments, "--dry-run")
        return self.repair(*arguments, "--yes")

    def attempt(self, output: str, *arguments: str) -> tuple[Process, list[tuple[str, str]]]:
        """The command's process, and what it was refused."""
        self._output, self._refused = output, []
        process = self.jobs.start(*arguments)
        process.wait()
        return process, self._refused

    def ids(self) -> list[int]:
        rows = self.read("sql", f"SELECT id FROM {NAME} ORDER BY id")["rows"]
        return [int(row["id"]) for row in rows]

    def unused(self, output: str) -> set[str]:
        return self.grants[output].keys() - self.used[output]

    def _run(self, output: str, arguments: tuple[str, ...], exit_code: int) -> Any:
        process, refused = self.attempt(output, *arguments)
        assert refused == [], str(process)
        return json.loads(process.expect(exit_code).stdout)

    def _respond(self, request: Request) -> Reply:
        call, grants = Call(request), self.grants[self._output]
        needed = needs(call, self._table_bucket)
        self.used[self._output].update(action for action, _ in needed)
        refused = [
            (action, resource)
            for action, resource in needed
            if not any(fnmatchcase(resource, granted) for granted in grants.get(action, ()))
        ]
        self._refused += refused
        if refused or self.unavailable(call):
            return refusal(call, 403, "AccessDenied")
        return self._forward(request)


@pytest.fixture(params=["delta", "parquet", "iceberg", "table bucket"])
def kind(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def operators(
    aws_job: Job, emulator: str, cleanup: ExitStack, kind: str, ledger: DynamoLedger
) -> Operators:
    return Operators(aws_job, emulator, cleanup, kind, ledger)


def put(source: S3Prefix, *ids: int) -> None:
    rows = "".join(f"{n},item-{n},2026-01-0{n % 2 + 1},north,x\n" for n in ids)
    source.put(f"{ids[0]}.csv", f"id,item,day,region,note\n{rows}".encode())


def inspect(operators: Operators, run: str) -> None:
    for command in ("status", "runs", "verify", "show", "schema", "quarantine", "report", "check"):
        operators.read(command, NAME)
    operators.read("runs", NAME, run)
    operators.read("explain", NAME, "1.csv")
    operators.read("preview", f"{operators.source.location}1.csv", "--job", NAME)
    operators.read("doctor")


def test_each_command_calls_only_what_its_policy_allows(
    operators: Operators, ledger: DynamoLedger, kind: str
) -> None:
    read, repair, change = operators.read, operators.repair, operators.rehearse_and_repair
    source, deployment = operators.source, operators.deployment

    put(source, 1, 2, -1)
    first = change("run", NAME)["run_id"]
    put(source, 3, 4)
    source.put("9.csv", broken(csv_of([9])))
    repair("run", NAME, exit_code=1)
    read("status")
    put(source, 9)
    repair("retry", NAME)
    repair("quarantine", NAME, "--replay")
    inspect(operators, first)
    assert operators.ids() == [1, 2, 3, 4, 9]

    repair("suspend", NAME)
    repair("resume", NAME)
    repair("run", NAME, "--remote")
    repair("cancel", NAME)
    deployment.dead_letters.send(events.s3(f"{source.location}1.csv"))
    assert read("redrive", "--dry-run")["messages"] == repair("redrive")["messages"] == 1

    change("unload", NAME, "9.csv")
    change("rewind", NAME, "--to", first)
    assert operators.ids() == [1, 2]
    put(source, 5)
    change("skip", NAME, "--prefix", "5")
    repair("run", NAME)
    read("compact", NAME, "--dry-run")
    repair("compact", NAME)
    change("reload", NAME, "3.csv")

    change("schema", NAME, "--retype", "id=integer")
    change("schema", NAME, "--rename", "note=remark")
    change("schema", NAME, "--drop", "remark")
    operators.jobs.configure(NAME, partition_by=["region"])
    change("repartition", NAME)
    change("erase", NAME, "id=2")
    assert operators.ids() == [1, 3, 4]

    ledger.clear()
    change("recover", NAME)
    change("reset", NAME)
    repair("doctor")

    # The bucket notifies the queue itself here, and only Iceberg is read through the catalog.
    unread = {"events:ListRuleNamesByTarget", "events:DescribeRule"}
    assert operators.unused(READER) <= unread | (
        {"glue:GetTable"} if kind in ("delta", "parquet") else set()
    )
    # Glue may hold a batch of updates against the action for a single one.
    spare = unread | {"s3:AbortMultipartUpload", "glue:UpdatePartition"}
    if kind != "parquet":
        spare |= {action for action in operators.grants[REPAIRER] if "Partition" in action}
    if kind == "table bucket":
        spare.add("s3:DeleteObject")
    assert operators.unused(REPAIRER) <= spare


@pytest.mark.parametrize("kind", ["delta", "parquet", "iceberg"])
def test_the_repairer_may_replace_a_lost_data_file(operators: Operators, lake: S3Prefix) -> None:
    put(operators.source, 1)
    operators.repair("run", NAME)
    [lost] = (name for name in lake.names() if name.endswith(".parquet"))
    lake.delete(lost)

    operators.read("verify", NAME, exit_code=1)
    operators.rehearse_and_repair("repair", NAME)
    operators.repair("run", NAME)

    assert operators.ids() == [1]


@pytest.mark.parametrize("kind", ["delta", "parquet"])
def test_the_repairer_may_adopt_files(operators: Operators, lake: S3Prefix) -> None:
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": [7], "item": ["theirs"]}), file)
    lake.put("day=2026-01-01/theirs.parquet", file.getvalue())

    operators.rehearse_and_repair("adopt", NAME)

    assert operators.ids() == [7]


@pytest.mark.parametrize("kind", ["delta"])
def test_a_reader_who_tries_a_repair_is_told_what_was_denied(operators: Operators) -> None:
    put(operators.source, 1)
    operators.repair("run", NAME)

    process, refused = operators.attempt(READER, "reset", NAME, "--yes")

    assert refused[0][0] in process.expect(1).stderr
    assert operators.ids() == [1]


def from_first(match: Callable[[Request], bool], *, lands: bool) -> Callable[[Call], bool]:
    """Cuts a run off at its first such request, so that it cannot even tidy up."""
    is_cut = False

    def unavailable(call: Call) -> bool:
        nonlocal is_cut
        was_cut, is_cut = is_cut, is_cut or match(call.request)
        return was_cut if lands else is_cut

    return unavailable


@pytest.fixture(
    params=[(is_data_upload, True), (is_commit, False), (is_commit, True)],
    ids=["while writing", "before the commit", "after the commit"],
)
def last_good_run(request: pytest.FixtureRequest, operators: Operators) -> str:
    """The next one died, and a file that is held has since been deleted."""
    source, (match, lands) = operators.source, request.param
    operators.jobs.configure(NAME, lease="1s")
    put(source, 1, 2, -1)
    source.put("gone.csv", broken(csv_of([9])))
    run = operators.repair("run", NAME, exit_code=1)["run_id"]

    put(source, 3)
    operators.unavailable = from_first(match, lands=lands)
    operators.attempt(REPAIRER, "run", NAME)[0].expect(1)
    operators.unavailable = lambda _: False
    source.delete("gone.csv")
    expiry = time.time() + 1
    wait_until(lambda: time.time() > expiry, "the lease to run out")
    return str(run)


@pytest.mark.parametrize("kind", ["delta"])
def test_the_reader_tidies_nothing_after_a_dead_run(
    operators: Operators, last_good_run: str
) -> None:
    for command in ("status", "show", "schema", "quarantine", "report", "doctor"):
        operators.read(command, NAME)
    for file in ("3.csv", "gone.csv"):
        operators.read("explain", NAME, file)
    operators.read("preview", f"{operators.source.location}3.csv", "--job", NAME)
    assert operators.ids()[:2] == [1, 2]

    for command in ("run", "reset", "skip", "recover", "reload"):
        operators.read(command, NAME, "--dry-run")
    operators.read("rewind", NAME, "--to", last_good_run, "--dry-run")
    operators.read("unload", NAME, "1.csv", "--dry-run")
    operators.read("schema", NAME, "--retype", "id=integer", "--dry-run")
    operators.read("erase", NAME, "id=2", "--dry-run")


@pytest.mark.parametrize("kind", ["delta"])
@pytest.mark.usefixtures("last_good_run")
def test_a_reader_of_an_unfinished_commit_is_answered_or_told_what_was_denied(
    operators: Operators,
) -> None:
    def check(*arguments: str) -> None:
        process, refused = operators.attempt(READER, *arguments)
        if refused and not process.stdout:
            assert "Allow dynamodb:PutItem" in process.expect(1).stderr
        else:
            assert json.loads(process.stdout)

    check("verify", NAME)
    check("repair", NAME, "--dry-run")
    check("compact", NAME, "--dry-run")
    operators.jobs.configure(NAME, partition_by=["region"])
    check("repartition", NAME, "--dry-run")
