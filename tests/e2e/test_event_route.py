"""`doctor` follows an event from the bucket, through the rule and the queue, to `ingest`."""

import json
import uuid
from contextlib import ExitStack
from typing import Any

import boto3
import pytest

from harness import loopback
from harness.data import csv_of
from harness.deployment import Deployment
from harness.job import Job
from harness.loopback import Reply, Request
from harness.places import S3Prefix
from harness.proxy import Proxy
from harness.template import Stack

STEPS = ("events", "event rule", "event queue", "ingest trigger")


class Route:
    """The template's rule, queue policy and trigger, for a bucket that exists already."""

    def __init__(self, deployment: Deployment, landing: S3Prefix) -> None:
        self.deployment, self.name = deployment, uuid.uuid4().hex
        self.events, self.functions = boto3.client("events"), boto3.client("lambda")
        self.stack = Stack(SourceBucket=landing.bucket, SourcePrefix=landing.prefix)
        landing.put("a.csv", csv_of([1]))

        self.admit(self.put_rule(self.stack))
        self.events.put_targets(
            Rule=self.name, Targets=[{"Id": "ingest", "Arn": deployment.queue.arn}]
        )
        trust = json.dumps(self.stack["IngestRole"]["AssumeRolePolicyDocument"])
        role = boto3.client("iam").create_role(RoleName=self.name, AssumeRolePolicyDocument=trust)
        self.functions.create_function(
            FunctionName=self.name,
            Role=role["Role"]["Arn"],
            Runtime="provided.al2023",
            Code={"ZipFile": b"never run"},
        )
        self.trigger = self.functions.create_event_source_mapping(
            FunctionName=self.name,
            EventSourceArn=deployment.queue.arn,
            FunctionResponseTypes=["ReportBatchItemFailures"],
        )["UUID"]

    def put_rule(self, stack: Stack) -> str:
        pattern = json.dumps(stack["SourceRule"]["EventPattern"])
        return str(self.events.put_rule(Name=self.name, EventPattern=pattern)["RuleArn"])

    def admit(self, rule: str) -> None:
        policy = json.dumps(self.stack["WorkQueuePolicy"]["PolicyDocument"])
        policy = policy.replace("<WorkQueue.Arn>", self.deployment.queue.arn)
        boto3.client("sqs").set_queue_attributes(
            QueueUrl=self.deployment.queue.url,
            Attributes={"Policy": policy.replace("<SourceRule.Arn>", rule)},
        )

    def steps(self, exit_code: int) -> dict[str, Any]:
        checks = self.deployment.cli("doctor", exit_code=exit_code)["checks"]
        return {check["check"]: check for check in checks if check["check"] in STEPS}

    def problem(self, step: str) -> str:
        """Fails if another step has one."""
        steps = self.steps(exit_code=1)
        assert [name for name, check in steps.items() if not check["ok"]] == [step]
        return str(steps[step]["problem"])


@pytest.fixture
def route(
    aws_job: Job, emulator: str, proxy: Proxy, cleanup: ExitStack, landing: S3Prefix
) -> Route:
    def respond(request: Request) -> Reply:
        # The emulator takes this setting, and leaves it out of its answer.
        if "?notification" not in request.target:
            return proxy.respond(request)
        settings = (
            "<NotificationConfiguration><EventBridgeConfiguration/></NotificationConfiguration>"
        )
        return Reply(200, {"content-type": "application/xml"}, settings.encode())

    aws_job.sandbox.environment["AWS_ENDPOINT_URL"] = cleanup.enter_context(loopback.serve(respond))
    return Route(Deployment(aws_job, emulator, cleanup), landing)


def test_the_templates_route_passes_every_step(route: Route) -> None:
    steps = route.steps(exit_code=0)

    assert tuple(steps) == STEPS
    assert [check for check in steps.values() if "warning" in check] == []


def test_a_rule_that_is_disabled_or_for_other_files_is_found(
    route: Route, landing: S3Prefix
) -> None:
    route.events.disable_rule(Name=route.name)
    assert f'aws events enable-rule --name "{route.name}"' in route.problem("event rule")
    route.events.enable_rule(Name=route.name)

    for other in (
        Stack(SourceBucket="other"),
        Stack(SourceBucket=landing.bucket, SourcePrefix="x/"),
    ):
        route.put_rule(other)
        assert "no EventBridge rule" in route.problem("event rule")


def test_a_queue_that_shuts_the_rule_out_is_found(route: Route) -> None:
    route.admit("arn:aws:events:us-east-1:123456789012:rule/another")

    assert f"rule/{route.name}" in route.problem("event queue")


def test_a_trigger_that_is_disabled_or_loses_messages_is_found(route: Route) -> None:
    route.functions.update_event_source_mapping(UUID=route.trigger, Enabled=False)
    assert f'--uuid "{route.trigger}" --enabled' in route.problem("ingest trigger")

    route.functions.delete_event_source_mapping(UUID=route.trigger)
    assert "no function" in route.steps(exit_code=0)["ingest trigger"]["warning"]

    route.functions.create_event_source_mapping(
        FunctionName=route.name, EventSourceArn=route.deployment.queue.arn
    )
    assert "deletes the messages that fail" in route.problem("ingest trigger")


def test_a_step_that_may_not_be_read_is_unknown(route: Route, proxy: Proxy) -> None:
    with proxy.denying(lambda request: "/events/" in request.headers["authorization"]):
        steps = route.steps(exit_code=0)

    assert "Allow events:ListRuleNamesByTarget" in steps["event rule"]["warning"]
    assert "event queue" not in steps


@pytest.mark.parametrize(
    "narrowing",
    [
        {"Events": ["s3:ObjectCreated:Put"]},
        {"Filter": {"Key": {"FilterRules": [{"Name": "suffix", "Value": ".json"}]}}},
        {"Filter": {"Key": {"FilterRules": [{"Name": "prefix", "Value": "in/2020/"}]}}},
    ],
)
def test_a_notification_of_only_some_files_is_pointed_out(
    aws_job: Job, emulator: str, cleanup: ExitStack, landing: S3Prefix, narrowing: dict[str, Any]
) -> None:
    deployment = Deployment(aws_job, emulator, cleanup)
    rule = {"QueueArn": deployment.queue.arn, "Events": ["s3:ObjectCreated:*"]} | narrowing
    landing.s3.put_bucket_notification_configuration(
        Bucket=landing.bucket, NotificationConfiguration={"QueueConfigurations": [rule]}
    )

    [step] = (it for it in deployment.cli("doctor")["checks"] if it["check"] == "events")

    assert "only some new files" in step["warning"]
