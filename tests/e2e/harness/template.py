"""infra/template.yaml as CloudFormation evaluates it, and what IAM demands of a call."""

import json
import re
import subprocess
from collections.abc import Iterable
from functools import cache
from typing import Any
from urllib.parse import parse_qs, unquote

import yaml  # type: ignore[import-untyped]

from harness.deployment import Call
from harness.process import ROOT

INFRA = ROOT / "infra"

# Turns every condition the other way from the defaults.
EVERYTHING = {
    "ConfigFile": "lakemark.toml",
    "AlarmEmail": "ops@example.com",
    "SourceBucket": "theirs",
    "SourcePrefix": "in/dt=1/",
    "LakeBucket": "lake",
    "LakePrefix": "tables/",
    "LedgerTable": "kept",
    "GlueDatabase": "",
    "TransferAcceleration": "true",
    "IcebergInGlue": "true",
    "TableBucketArn": "arn:aws:s3tables:us-east-1:123456789012:bucket/tables",
    "KmsKeyArn": "arn:aws:kms:us-east-1:123456789012:key/own",
    "OtherKeyArns": "arn:aws:kms:us-east-1:123456789012:key/other",
    "SecretArns": "arn:aws:secretsmanager:us-east-1:123456789012:secret:a-AbCdEf",
    "TopicArns": "arn:aws:sns:us-east-1:123456789012:a,arn:aws:sns:us-east-1:123456789012:b",
    "EventBusArns": "arn:aws:events:us-east-1:123456789012:event-bus/default",
    "ExtraPolicyArn": "arn:aws:iam::123456789012:policy/extra",
    "SubnetIds": "subnet-0a,subnet-0b",
    "SecurityGroupIds": "sg-0a",
    "ReserveConcurrency": "true",
    "BatchingWindowSeconds": "0",
    "RequesterPays": "true",
    "S3Encryption": "aws:kms",
    "UseFipsEndpoints": "true",
}

# What `lakemark stack` adds, which takes the place of grants that the parameters above make.
LISTS = {
    "SourceBucketArns": "arn:aws:s3:::theirs",
    "SourceArns": "arn:aws:s3:::theirs/in/*",
    "LakeBucketArns": "arn:aws:s3:::lake",
    "LakeArns": "arn:aws:s3:::lake/orders/*,arn:aws:s3:::lake/orders.lakemark/*",
    "GlueArns": "arn:aws:glue:*:*:catalog",
    "GlueInputArns": "arn:aws:glue:*:*:catalog",
    "EventPattern": '{"source": ["aws.s3"]}',
}

_PSEUDO_PARAMETERS = {
    "AWS::AccountId": "123456789012",
    "AWS::Partition": "aws",
    "AWS::Region": "us-east-1",
    "AWS::StackName": "stack",
    "AWS::NoValue": None,
}


_SAM_PARSER = """
import json, click
from samcli.commands._utils.options import parameter_override_option

@click.command()
@parameter_override_option
def deploy(parameter_overrides):
    print(json.dumps(parameter_overrides))

deploy()
"""


def _long_form(loader: Any, tag: str, node: Any) -> Any:
    read = {"scalar": loader.construct_scalar, "sequence": loader.construct_sequence}[node.id]
    return {f"!{tag}": read(node)}


@cache
def template() -> Any:
    """The template as written, with `!Ref X` as `{"!Ref": "X"}`."""
    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("!", _long_form)
    return yaml.load((INFRA / "template.yaml").read_text("utf-8"), loader)


class Stack:
    """The template under some parameters. A resource reads `<Name>`, or `<Name.Attribute>`."""

    def __init__(self, **parameters: str) -> None:
        declared = template()["Parameters"]
        for name, value in parameters.items():
            assert re.fullmatch(declared[name].get("AllowedPattern", ".*"), value), name
        defaults = {name: parameter["Default"] for name, parameter in declared.items()}
        self._values = _PSEUDO_PARAMETERS | defaults | parameters
        self._present = self._section("Resources")
        self.resources: Any = self.resolve(self._present)
        self.outputs = {k: self.resolve(v["Value"]) for k, v in self._section("Outputs").items()}

    def __getitem__(self, name: str) -> Any:
        return self.resources[name]["Properties"]

    def of_type(self, *types: str) -> dict[str, Any]:
        return {name: found for name, found in self.resources.items() if found["Type"] in types}

    def holds(self, condition: str) -> bool:
        return bool(self.resolve(template()["Conditions"][condition]))

    def function(self, name: str) -> Any:
        return self.resolve(template()["Globals"]["Function"]) | self[f"{name.title()}Function"]

    def variables(self, function: str) -> dict[str, str]:
        """Without the empty ones, which count as unset."""
        return {k: v for k, v in self.function(function)["Environment"]["Variables"].items() if v}

    def grants(self, function: str, *, by_lambda: bool = False) -> dict[str, set[str]]:
        """Resources by action: for the function's code, or for Lambda on its behalf."""
        role = self[self.function(function)["Role"].removeprefix("<").removesuffix(".Arn>")]
        managed = [self[arn.strip("<>")] for arn in role["ManagedPolicyArns"] if arn[0] == "<"]
        return _grants(
            statement
            for policy in managed + role["Policies"]
            for statement in policy["PolicyDocument"]["Statement"]
            if statement["Sid"].startswith("Lambda") == by_lambda
        )

    def broken_rules(self) -> list[str]:
        return [
            name
            for name, rule in self.resolve(template()["Rules"]).items()
            if rule.get("RuleCondition", True) and not all(a["Assert"] for a in rule["Assertions"])
        ]

    def policy(self, output: str) -> Any:
        """The document of the managed policy whose ARN is that output."""
        return self[self.outputs[output].strip("<>")]["PolicyDocument"]

    def policy_grants(self, *outputs: str) -> dict[str, set[str]]:
        """Resources by action, for someone who has those policies."""
        return _grants(each for output in outputs for each in self.policy(output)["Statement"])

    def resolve(self, node: Any) -> Any:
        if isinstance(node, list):
            return [value for value in map(self.resolve, node) if value is not None]
        if not isinstance(node, dict):
            return node
        match list(node.items()):
            case [("!If", [condition, then, otherwise])]:
                return self.resolve(then if self.holds(condition) else otherwise)
            case [(tag, argument)] if tag.startswith("!"):
                return self._call(tag, self.resolve(argument))
        resolved = {key: self.resolve(value) for key, value in node.items()}
        return {key: value for key, value in resolved.items() if value is not None}

    def _call(self, tag: str, argument: Any) -> Any:
        match tag, argument:
            case "!Ref" | "!GetAtt", name:
                return self._look_up(name)
            case "!Sub", str():
                return self._call(tag, [argument, {}])
            case "!Sub", [text, own]:
                return re.sub(
                    r"\$\{(.+?)\}",
                    lambda m: own[m[1]] if m[1] in own else self._look_up(m[1]),
                    text,
                )
            case "!Split", [separator, text]:
                return text.split(separator)
            case "!Join", [separator, parts]:
                return separator.join(parts)
            case "!Condition", name:
                return self.holds(name)
            case "!Equals", [left, right]:
                return left == right
            case "!Not", [value]:
                return not value
            case "!And", values:
                return all(values)
            case "!Or", values:
                return any(values)
        raise NotImplementedError(tag)

    def _look_up(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        assert name.partition(".")[0] in self._present, f"{name} is not in this stack"
        return f"<{name}>"

    def _section(self, name: str) -> dict[str, Any]:
        entries = template()[name].items()
        return {k: v for k, v in entries if "Condition" not in v or self.holds(v["Condition"])}


def overrides_as_sam_reads_them(arguments: list[str]) -> Any:
    venv = subprocess.check_output([ROOT / "scripts" / "venv", "infra"], text=True).strip()
    return json.loads(
        subprocess.check_output([f"{venv}/bin/python", "-c", _SAM_PARSER, *arguments])
    )


def _grants(statements: Iterable[Any]) -> dict[str, set[str]]:
    grants: dict[str, set[str]] = {}
    for statement in statements:
        assert statement["Effect"] == "Allow"
        for action in listed(statement["Action"]):
            grants.setdefault(action, set()).update(listed(statement["Resource"]))
    return grants


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def s3_needs(call: Call) -> list[tuple[str, str]]:
    """Each action that the call needs, with the bucket or object that it needs it on."""
    path, headers = call.path.strip("/"), call.request.headers
    if call.action == "s3:DeleteObject":
        keys = re.findall("<Key>(.*?)</Key>", call.request.body.decode())
        return [(call.action, f"{path}/{key}") for key in keys]
    if source := headers.get("x-amz-copy-source"):
        return [(call.action, path), ("s3:GetObject", unquote(source))]
    return [(call.action, path)]


def arn(service: str, resource: str) -> str:
    return f"arn:aws:{service}:us-east-1:123456789012:{resource}"


def needs(call: Call, table_bucket: str = "") -> list[tuple[str, str]]:
    """Each action that the call needs, with the ARN that it needs it on."""
    method, path = call.request.method, call.path.strip("/")
    # IAM knows a table in a table bucket by an id that no call carries.
    managed_table = f"{table_bucket}/table/id"
    match call.service:
        case "s3" if "notification" in call.query and method == "GET":
            return [("s3:GetBucketNotification", f"arn:aws:s3:::{path}")]
        case "s3" if path.partition("/")[0].endswith("--table-s3"):
            verb = {"s3:GetObject": "Get", "s3:PutObject": "Put"}[call.action]
            return [(f"s3tables:{verb}TableData", managed_table)]
        case "s3":
            return [(action, f"arn:aws:s3:::{place}") for action, place in s3_needs(call)]
        case "s3tables":
            assert path.startswith(f"tables/{table_bucket}/")
            if not path.endswith("/metadata-location"):
                return [("s3tables:CreateTable", table_bucket)]
            verb = {"GET": "Get", "PUT": "Update"}[method]
            return [(f"s3tables:{verb}TableMetadataLocation", managed_table)]
        case "lambda":
            assert (method, path.rpartition("/")[2]) == ("GET", "event-source-mappings")
            return [("lambda:ListEventSourceMappings", "*")]
        case "sns":
            return [(call.action, parse_qs(call.request.body.decode())["TopicArn"][0])]
    names = _resources(call.service, json.loads(call.request.body))
    return [
        (call.action, name if name[:4] == "arn:" else arn(call.service, name)) for name in names
    ]


def _resources(service: str, body: Any) -> list[str]:
    match service:
        case "dynamodb":
            return [f"table/{name}" for name in body.get("RequestItems") or [body["TableName"]]]
        case "sqs":
            return [body["QueueUrl"].rpartition("/")[2]]
        case "glue":
            database = body["DatabaseName"]
            table = body.get("TableName") or body.get("TableInput", body)["Name"]
            return ["catalog", f"database/{database}", f"table/{database}/{table}"]
        case "secretsmanager":
            return [body["SecretId"]]
        case "events":
            return [f"event-bus/{entry['EventBusName']}" for entry in body["Entries"]]
    raise NotImplementedError(service)
