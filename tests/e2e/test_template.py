"""infra/template.yaml agrees with the code, and with the rules of AWS that emulators ignore."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import boto3
import pytest

from harness.data import broken, csv_of, noisy_csv_of
from harness.deployment import Deployment
from harness.job import Job
from harness.ledger import DynamoLedger
from harness.places import S3Prefix
from harness.process import ROOT
from harness.template import (
    EVERYTHING,
    INFRA,
    LISTS,
    Stack,
    overrides_as_sam_reads_them,
    s3_needs,
    template,
)

FUNCTIONS = ["ingest", "tick", "compact"]

# The parameters that give the code something more to call.
DESTINATIONS = {name: EVERYTHING[name] for name in ("SecretArns", "TopicArns", "EventBusArns")}


def allowed_actions(function: str) -> set[str]:
    """The IAM actions, such as `s3:GetObject`, that the function's own code may call."""
    return set(Stack(**DESTINATIONS).grants(function))


@cache
def rust_sources() -> str:
    paths = [path for top in ("functions", "shared") for path in ROOT.glob(f"{top}/*/src/**/*.rs")]
    return "\n".join(path.read_text("utf-8") for path in paths)


@pytest.fixture(params=[{}, EVERYTHING], ids=["defaults", "everything"])
def stack(request: pytest.FixtureRequest) -> Stack:
    return Stack(**request.param)


def test_the_two_stacks_take_every_condition_both_ways() -> None:
    plain, full = Stack(), Stack(**EVERYTHING | LISTS)

    assert [
        name for name in template()["Conditions"] if plain.holds(name) == full.holds(name)
    ] == []


def test_the_code_reads_every_variable() -> None:
    variables = Stack().function("ingest")["Environment"]["Variables"]

    assert [name for name in variables if f'"{name}"' not in rust_sources()] == []


def test_the_code_prints_every_metric_that_is_watched() -> None:
    stack = Stack()
    watched = [
        [alarm["Namespace"], alarm["MetricName"], *alarm["Dimensions"][0].values()]
        for alarm in (stack[name] for name in stack.of_type("AWS::CloudWatch::Alarm"))
        if "Namespace" in alarm
    ]
    for widget in json.loads(stack["Dashboard"]["DashboardBody"])["widgets"]:
        watched += widget["properties"].get("metrics", [])
    own = [metric for metric in watched if not metric[0].startswith("AWS/")]

    assert {metric[3] for metric in own} == {stack.variables("tick")["LAKEMARK_STACK"]}
    words = {word for metric in own for word in metric[:3]}
    assert sorted(word for word in words if f'"{word}"' not in rust_sources()) == []


def test_every_binary_has_its_function(stack: Stack) -> None:
    manifests = (path.read_text("utf-8") for path in ROOT.glob("functions/*/Cargo.toml"))
    binaries = {tomllib.loads(manifest)["package"]["name"] for manifest in manifests}
    functions = stack.of_type("AWS::Serverless::Function")

    built = {name: f["Metadata"]["BuildProperties"]["Binary"] for name, f in functions.items()}
    assert built == {f"{binary.title()}Function": binary for binary in binaries}
    assert binaries == set(FUNCTIONS)
    for function in map(stack.function, binaries):
        assert (function["Handler"], function["Runtime"]) == ("bootstrap", "provided.al2023")
        assert (INFRA / function["CodeUri"]).resolve() == ROOT
        assert function["Timeout"] <= 900


def test_the_queue_suits_the_function(stack: Stack) -> None:
    ingest, queue = stack.function("ingest"), stack["WorkQueue"]
    mapping = ingest["Events"]["Work"]["Properties"]
    window = mapping["MaximumBatchingWindowInSeconds"]
    cap = mapping["ScalingConfig"]["MaximumConcurrency"]

    assert mapping["Queue"] == "<WorkQueue.Arn>"
    assert mapping["FunctionResponseTypes"] == ["ReportBatchItemFailures"]
    assert mapping["BatchSize"] <= 10 or window >= 1
    assert queue["VisibilityTimeout"] >= 6 * ingest["Timeout"] + window
    assert queue["RedrivePolicy"]["maxReceiveCount"] >= 5
    assert stack["DeadLetterQueue"]["MessageRetentionPeriod"] > queue["MessageRetentionPeriod"]
    assert ingest.get("ReservedConcurrentExecutions", cap) >= cap
    assert ingest["RecursiveLoop"] == "Allow"


@pytest.mark.parametrize(
    ("parameters", "window", "size"),
    [
        ({}, 5, 100),
        ({"BatchingWindowSeconds": "1"}, 1, 100),
        ({"BatchingWindowSeconds": "0"}, 0, 10),
    ],
)
def test_the_batch_fits_the_window(parameters: dict[str, str], window: int, size: int) -> None:
    mapping = Stack(**parameters).function("ingest")["Events"]["Work"]["Properties"]

    assert (int(mapping["MaximumBatchingWindowInSeconds"]), mapping["BatchSize"]) == (window, size)


def test_messages_stay_hidden_under_the_longest_window() -> None:
    stack = Stack()
    longest = max(template()["Parameters"]["BatchingWindowSeconds"]["AllowedValues"])

    assert (
        stack["WorkQueue"]["VisibilityTimeout"] >= 6 * stack.function("ingest")["Timeout"] + longest
    )


@pytest.mark.parametrize(("name", "rate"), [("tick", "1 minute"), ("compact", "1 hour")])
def test_schedules_ask_for_whatever_is_due(stack: Stack, name: str, rate: str) -> None:
    function = stack.function(name)
    [schedule] = (event["Properties"] for event in function["Events"].values())

    assert schedule["ScheduleExpression"] == f"rate({rate})"
    assert "job" not in json.loads(schedule["Input"])
    assert schedule["OmitName"]
    failures = function["EventInvokeConfig"]["DestinationConfig"]["OnFailure"]["Destination"]
    assert stack.grants(name, by_lambda=True)["sqs:SendMessage"] == {failures}


def test_data_outlives_the_stack_and_logs_expire() -> None:
    stack = Stack()
    data = stack.of_type("AWS::S3::Bucket", "AWS::DynamoDB::Table", "AWS::Glue::Database")

    assert len(data) == 4
    for resource in data.values():
        assert resource["DeletionPolicy"] == "RetainExceptOnCreate"
        assert resource["UpdateReplacePolicy"] == "Retain"
    assert stack["Ledger"]["PointInTimeRecoverySpecification"]["PointInTimeRecoveryEnabled"]
    for function in map(stack.function, FUNCTIONS):
        assert stack[function["LoggingConfig"]["LogGroup"].strip("<>")]["RetentionInDays"] == 30


@pytest.mark.parametrize("key", ["", EVERYTHING["KmsKeyArn"]])
def test_created_storage_is_private_and_encrypted(key: str) -> None:
    stack = Stack(KmsKeyArn=key)

    for bucket in (stack["NewSourceBucket"], stack["NewLakeBucket"]):
        assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
        [rule] = bucket["BucketEncryption"]["ServerSideEncryptionConfiguration"]
        assert rule["ServerSideEncryptionByDefault"].get("KMSMasterKeyID", "") == key
        assert "AbortIncompleteMultipartUpload" in bucket["LifecycleConfiguration"]["Rules"][0]
    assert stack["Ledger"].get("SSESpecification", {}).get("KMSMasterKeyId", "") == key
    for function in FUNCTIONS:
        assert stack.grants(function).get("kms:GenerateDataKey", {""}) == {key}


def test_one_job_comes_from_parameters() -> None:
    stack = Stack(JobName="sales", JobOptions="header = false")

    for function in FUNCTIONS:
        assert stack.function(function)["Layers"] == []
        assert stack.variables(function) == {
            "LAKEMARK_STACK": "stack",
            "LAKEMARK_STATE": stack.outputs["State"],
            "LAKEMARK_QUEUE_URL": stack.outputs["QueueUrl"],
            "LAKEMARK_JOB": "sales",
            "LAKEMARK_SOURCE": stack.outputs["Source"],
            "LAKEMARK_TARGET": stack.outputs["Target"],
            "LAKEMARK_GLUE_TABLE": "lakemark.sales",
            "LAKEMARK_OPTIONS": "header = false",
        }
        assert stack.grants(function)["s3:DeleteObject"] == {
            "arn:aws:s3:::<NewLakeBucket>/sales/*",
            "arn:aws:s3:::<NewLakeBucket>/sales.lakemark/*",
        }


@pytest.mark.parametrize(
    ("parameters", "added"),
    [
        ({"RequesterPays": "true"}, {"LAKEMARK_S3_REQUESTER_PAYS": "true"}),
        ({"UseFipsEndpoints": "true"}, {"AWS_USE_FIPS_ENDPOINT": "true"}),
        ({"S3Encryption": "aws:kms"}, {"LAKEMARK_S3_ENCRYPTION": "aws:kms"}),
    ],
)
def test_a_switch_sets_its_variable_on_every_function(
    parameters: dict[str, str], added: dict[str, str]
) -> None:
    plain, switched = Stack(), Stack(**parameters)

    for function in FUNCTIONS:
        # Not even empty, which the SDK does not take for a boolean.
        assert not added.keys() & plain.function(function)["Environment"]["Variables"].keys()
        assert switched.variables(function) == plain.variables(function) | added


@pytest.mark.parametrize("kind", ["", "AES256", "aws:kms", "aws:kms:dsse"])
def test_only_a_kms_header_names_the_key(kind: str) -> None:
    key = EVERYTHING["KmsKeyArn"]
    stack = Stack(LakeBucket="lake", KmsKeyArn=key, S3Encryption=kind)

    assert kind in template()["Parameters"]["S3Encryption"]["AllowedValues"]
    for function in FUNCTIONS:
        variables = stack.variables(function)
        assert variables.get("LAKEMARK_S3_ENCRYPTION", "") == kind
        assert variables.get("LAKEMARK_S3_KMS_KEY_ID") == (key if "kms" in kind else None)
        assert stack.grants(function)["kms:GenerateDataKey"] == {key}


def test_many_jobs_come_from_the_shipped_config() -> None:
    stack = Stack(**EVERYTHING)
    shipped = INFRA / stack["ConfigLayer"]["ContentUri"] / "lakemark.toml"

    assert tomllib.loads(shipped.read_text("utf-8"))["jobs"]
    for function in FUNCTIONS:
        assert stack.function(function)["Layers"] == ["<ConfigLayer>"]
        assert stack.variables(function)["LAKEMARK_CONFIG"] == "/opt/lakemark.toml"
        assert stack.grants(function)["s3:DeleteObject"] == {"arn:aws:s3:::lake/tables/*"}


def test_a_created_bucket_notifies_the_queue() -> None:
    stack = Stack()
    bucket = stack["NewSourceBucket"]
    [sender] = stack["WorkQueuePolicy"]["PolicyDocument"]["Statement"]

    assert bucket["NotificationConfiguration"]["QueueConfigurations"] == [
        {"Event": "s3:ObjectCreated:*", "Queue": "<WorkQueue.Arn>"}
    ]
    assert sender["Condition"]["ArnEquals"] == {
        "aws:SourceArn": f"arn:aws:s3:::{bucket['BucketName']}"
    }
    assert stack.resources["NewSourceBucket"]["DependsOn"] == "WorkQueuePolicy"


def test_an_existing_bucket_is_heard_through_eventbridge() -> None:
    stack = Stack(**EVERYTHING)
    [sender] = stack["WorkQueuePolicy"]["PolicyDocument"]["Statement"]

    assert stack.of_type("AWS::S3::Bucket", "AWS::S3::BucketPolicy") == {}
    assert stack["SourceRule"]["EventPattern"]["detail"] == {
        "bucket": {"name": ["theirs"]},
        "object": {"key": [{"prefix": "in/dt=1/"}, {"prefix": "in/dt%3D1/"}]},
    }
    assert sender["Condition"]["ArnEquals"] == {"aws:SourceArn": "<SourceRule.Arn>"}


@pytest.mark.parametrize(
    ("parameters", "broken"),
    [
        ({}, []),
        (EVERYTHING, []),
        ({"SubnetIds": "subnet-0a"}, ["VpcIsWhole"]),
        (EVERYTHING | LISTS, []),
        ({"LakeArns": LISTS["LakeArns"]}, ["ListsAreWhole"]),
        ({"KmsKeyArn": EVERYTHING["KmsKeyArn"], "S3Encryption": "AES256"}, ["KeyIsNotBypassed"]),
        (EVERYTHING | {"S3Encryption": "AES256"}, []),
        ({"SourceBucket": "both", "LakeBucket": "both"}, ["TablesAreNotWatched"]),
        ({"SourceBucket": "both", "LakeBucket": "both", "SourcePrefix": "in/"}, []),
    ],
)
def test_parameters_that_cannot_work_are_refused(
    parameters: dict[str, str], broken: list[str]
) -> None:
    assert broken == Stack(**parameters).broken_rules()


PARTITION_ACTIONS = {
    "glue:BatchCreatePartition",
    "glue:BatchUpdatePartition",
    "glue:UpdatePartition",
}


def test_each_function_may_do_its_work_and_no_more() -> None:
    def actions(service: str, names: str) -> set[str]:
        return {f"{service}:{name}" for name in names.split()}

    compact = actions("dynamodb", "GetItem BatchGetItem Query PutItem DeleteItem")
    compact |= actions("s3", "ListBucket GetObject PutObject DeleteObject AbortMultipartUpload")
    tick = compact | actions("glue", "GetTable CreateTable UpdateTable") | PARTITION_ACTIONS
    tick |= {"s3:GetObjectVersion", "sqs:SendMessage", "secretsmanager:GetSecretValue"}
    tick |= {"sns:Publish", "events:PutEvents"}

    assert allowed_actions("compact") == compact
    assert allowed_actions("tick") == tick
    assert allowed_actions("ingest") == tick | {"sqs:ChangeMessageVisibility"}


def test_a_catalog_key_is_granted_through_glue_to_those_that_register_tables() -> None:
    key = EVERYTHING["OtherKeyArns"]
    stack = Stack(OtherKeyArns=key)
    [statement] = (
        statement
        for statement in stack["SourcePolicy"]["PolicyDocument"]["Statement"]
        if "kms:Encrypt" in statement["Action"]
    )

    assert set(statement["Action"]) == {"kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey"}
    assert statement["Condition"] == {"StringLike": {"kms:ViaService": ["glue.*.amazonaws.com"]}}
    for function in FUNCTIONS:
        grants = stack.grants(function)
        assert grants.get("kms:Encrypt") == ({key} if "glue:UpdateTable" in grants else None)


def test_every_role_is_an_output(stack: Stack) -> None:
    for function in FUNCTIONS:
        assert stack.outputs[f"{function.title()}RoleArn"] == stack.function(function)["Role"]


def test_every_arn_follows_the_partition() -> None:
    text = json.dumps([template()[section] for section in ("Globals", "Resources", "Outputs")])

    assert set(re.findall(r"\barn:(\$\{.*?\}|[^:]*)", text)) == {"${AWS::Partition}"}


@pytest.mark.parametrize("table_format", ["delta", "parquet"])
def test_each_role_allows_what_its_function_really_calls(
    aws_job: Job,
    landing: S3Prefix,
    lake: S3Prefix,
    ledger: DynamoLedger,
    emulator: str,
    cleanup: ExitStack,
    table_format: str,
) -> None:
    name = lake.bucket.replace("-", "_")
    boto3.client("glue").create_database(DatabaseInput={"Name": name})
    boto3.client("secretsmanager").create_secret(Name=name, SecretString="k" * 32)
    topic = boto3.client("sns").create_topic(Name=name)["TopicArn"]
    stack = Stack(
        SourceBucket=landing.bucket,
        SourcePrefix=landing.prefix,
        LakeBucket=lake.bucket,
        LedgerTable=ledger.name,
        GlueDatabase=name,
        JobOptions=f'table_format = "{table_format}", partition_by = ["day"], '
        f'constants = {{ day = "1" }}, hash = ["id"], hash_key = "secretsmanager:{name}", '
        f'notify = [{{ sns = "{topic}" }}, {{ eventbridge = "default" }}], '
        'compaction = { min_files = 2, min_age = "0s", retention = "0s" }',
    )
    deployment = Deployment(aws_job, emulator, cleanup)
    deployment.variables = stack.variables("ingest") | {"LAKEMARK_QUEUE_URL": deployment.queue.url}
    deployment.wire_events()
    ingest, tick, compact = map(deployment.function, FUNCTIONS)

    files = [
        csv_of([0]),
        b"id,item,new\n1,a,b\n",
        broken(csv_of([2])),
        noisy_csv_of(range(3, 12_000)),
    ]
    for n, data in enumerate(files):
        landing.put(f"{n}.csv", data)
        deployment.drain(ingest)
    tick.invoke({})
    deployment.drain(ingest)
    assert compact.invoke({})["compactions"][0]["files_removed"] == 3
    tick.invoke({})
    deployment.queue.send("no event")
    assert len(deployment.deliver(ingest, deployment.next_messages())) == 1

    for call in deployment.calls:
        assert call.action in allowed_actions(call.caller), call.caller
    for function in FUNCTIONS:
        grants = stack.grants(function)
        calls = (c for c in deployment.calls if (c.caller, c.service) == (function, "s3"))
        for action, place in (need for call in calls for need in s3_needs(call)):
            assert any(fnmatchcase(f"arn:aws:s3:::{place}", arn) for arn in grants[action]), place
    assert any("uploadId" in call.query for call in deployment.calls)
    unused = allowed_actions("ingest") - {call.action for call in deployment.calls}
    rare = {"s3:AbortMultipartUpload", "s3:GetObjectVersion"}
    # Glue may hold a batch of updates against the action for a single one.
    rare |= PARTITION_ACTIONS if table_format == "delta" else {"glue:UpdatePartition"}
    assert unused <= rare


@pytest.mark.parametrize("function", FUNCTIONS)
def test_sources_are_only_read(stack: Stack, function: str) -> None:
    bucket = stack.outputs["Source"].split("/")[2]
    grants = stack.grants(function)

    on_source = {action for action, arns in grants.items() if any(bucket in arn for arn in arns)}
    reading = {"s3:ListBucket", "s3:GetObject", "s3:GetObjectVersion"}
    assert on_source == (set() if function == "compact" else reading)
    assert not any("*" in arns for arns in grants.values())


def test_every_alarm_is_sent_and_shown(stack: Stack) -> None:
    alarms = stack.of_type("AWS::CloudWatch::Alarm")
    shown = json.loads(stack["Dashboard"]["DashboardBody"])["widgets"][0]["properties"]["alarms"]

    assert set(shown) == {f"<{name}.Arn>" for name in alarms}
    assert all(stack[name]["AlarmActions"] == ["<AlarmTopic>"] for name in alarms)
    assert stack["SilentTickAlarm"]["TreatMissingData"] == "breaching"
    assert stack["HeldFilesAlarm"]["TreatMissingData"] == "ignore"


def test_the_manual_names_every_parameter_and_output() -> None:
    manual = (ROOT / "docs" / "deployment.md").read_text("utf-8")
    names = [*template()["Parameters"], *template()["Outputs"]]

    assert [name for name in names if f"`{name}`" not in manual] == []


def _overrides_as_sam_reads_them(arguments: str) -> Any:
    return overrides_as_sam_reads_them(shlex.split(arguments))


def test_sam_reads_job_options_as_the_manual_quotes_them() -> None:
    manual = (ROOT / "docs" / "deployment.md").read_text("utf-8").replace("\\\n", "")
    [quoted] = re.findall("sam deploy (--parameter-overrides .*JobOptions.*)", manual)
    [bare] = re.findall("`('JobOptions=.*?')` silently sends `header`", manual)

    assert _overrides_as_sam_reads_them(quoted) == {
        "JobName": "sales",
        "JobOptions": 'partition_by = ["year"], encoding = "shift_jis"',
    }
    assert _overrides_as_sam_reads_them(f"--parameter-overrides {bare}") == {"JobOptions": "header"}


def test_an_attached_bucket_feeds_the_queue_and_keeps_its_notifications(landing: S3Prefix) -> None:
    s3, sqs, events, name = landing.s3, boto3.client("sqs"), boto3.client("events"), landing.bucket
    url = sqs.create_queue(QueueName=name)["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]["QueueArn"]
    theirs = [{"Id": "theirs", "QueueArn": arn, "Events": ["s3:ObjectRemoved:*"]}]
    s3.put_bucket_notification_configuration(
        Bucket=name, NotificationConfiguration={"QueueConfigurations": theirs}
    )
    pattern = Stack(SourceBucket=name, SourcePrefix="in/")["SourceRule"]["EventPattern"]
    events.put_rule(Name=name, EventPattern=json.dumps(pattern))
    events.put_targets(Rule=name, Targets=[{"Id": "ingest", "Arn": arn}])

    subprocess.run([sys.executable, INFRA / "enable_eventbridge.py", name], check=True)
    for key in ("in/a.csv", "elsewhere/b.csv"):
        s3.put_object(Bucket=name, Key=key, Body=b"id\n1\n")

    messages = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10)["Messages"]
    bodies = [json.loads(message["Body"]) for message in messages]
    assert [body["detail"]["object"]["key"] for body in bodies if "detail" in body] == ["in/a.csv"]
    assert s3.get_bucket_notification_configuration(Bucket=name)["QueueConfigurations"] == theirs


def test_every_function_may_commit_to_iceberg_when_asked() -> None:
    bucket = EVERYTHING["TableBucketArn"]
    stack = Stack(IcebergInGlue="true", TableBucketArn=bucket)

    for grants in map(stack.grants, FUNCTIONS):
        assert {"glue:GetTable", "glue:CreateTable", "glue:UpdateTable"} <= grants.keys()
        assert grants["s3tables:UpdateTableMetadataLocation"] == {bucket, f"{bucket}/table/*"}
