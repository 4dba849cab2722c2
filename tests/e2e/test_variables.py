"""`[vars]` and `[defaults]`: one config for several stages and many jobs."""

import pytest

from harness.project import Project

JOB = '[jobs.shop]\nsource = "in"\ntarget = "lake/${folder}"\n'
VARS = '[vars]\nstage = "dev"\nfolder = "${stage}_orders"\n'


def target(project: Project, *flags: str) -> str:
    return str(project.json("check", *flags)["jobs"][0]["resolved"]["target"])


def test_a_flag_comes_before_the_environment_and_that_before_the_file(project: Project) -> None:
    project.configure(VARS + JOB)
    assert target(project) == "lake/dev_orders"

    project.sandbox.environment["LAKEMARK_VAR_STAGE"] = "test"
    assert target(project) == "lake/test_orders"
    assert target(project, "--var", "stage=${prod}") == "lake/${prod}_orders"


def test_a_function_takes_the_stacks_variables(project: Project) -> None:
    project.configure(VARS + JOB)
    project.put("a.csv", "id\n1\n")
    variables = {"LAKEMARK_CONFIG": str(project.config), "LAKEMARK_VARS": "stage=prod"}

    project.sandbox.function("tick", **variables).invoke({"job": "shop"})

    assert project.tables() == ["prod_orders"]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (VARS + JOB.replace("folder", "foldr"), [], "line 6: unknown variable `foldr`; did you"),
        (VARS + JOB, ["--var", "stge=prod"], "no variable `stge`, which was given a value; did"),
        (VARS + JOB, ["--var", "prod"], "NAME=VALUE"),
        (VARS + JOB + 'filter = "a = ${"', [], "line 7: `${` has no `}`"),
        ("[vars]\nstage = 1\n", [], "line 2: write the value of `stage` in quotes"),
        ("[defaults]\nmax_rescued = 7\n" + JOB, [], 'line 2: job "shop": `max_rescued`'),
        ("[defaults]\nwiden_all = true\n" + JOB, [], "line 2: unknown key `widen_all`"),
    ],
)
def test_a_mistake_is_refused_with_its_line(
    project: Project, config: str, flags: list[str], words: str
) -> None:
    project.configure(config)

    assert words in project.cli("check", *flags, exit_code=2).stderr


def test_a_config_without_variables_keeps_its_dollars(project: Project) -> None:
    job = JOB + 'constants = { note = "${stage} $${stage}" }\n'
    project.sandbox.environment["LAKEMARK_VAR_STAGE"] = "prod"
    project.configure(job.replace("${folder}", "plain"))
    project.put("a.csv", "id\n1\n")

    assert "no [vars]" in project.cli("run").stderr
    assert project.table("plain").values("note") == ["${stage} $${stage}"]

    project.configure(VARS + job)
    assert project.json("check")["jobs"][0]["resolved"]["constants"] == {"note": "prod ${stage}"}


def test_a_default_goes_only_to_the_jobs_that_it_suits(project: Project) -> None:
    project.configure(
        """
        [defaults]
        on_overwrite = "replace"
        format = "csv"
        tls = "disable"
        primary_key = ["id"]
        compaction = { min_files = 3, min_age = "1h" }
        notify = [{ webhook = "https://hooks.example/T0/s3cret" }]
        [jobs]
        files = { source = "a", target = "lake/a", compaction = { min_files = 5 } }
        keyed = { source = "b", target = "lake/b", write_mode = "upsert" }
        trail = { source = "c", target = "lake/c", preset = "cloudtrail" }
        rows = { source = "postgres://reader@db/shop", table = "d", target = "lake/d" }
        sums = { sql = "select count(*) as n from files", target = "lake/e" }
        """
    )

    check = project.cli("check")
    jobs = {job["job"]: job["resolved"] for job in project.json("check")["jobs"]}

    optional = {"on_overwrite", "format", "tls", "primary_key"}
    assert {name: optional & set(keys) for name, keys in jobs.items()} == {
        "files": {"on_overwrite", "format"},
        "keyed": {"format", "primary_key"},
        "trail": {"on_overwrite"},
        "rows": {"tls"},
        "sums": set(),
    }
    assert jobs["files"]["compaction"] == {"min_files": 5, "min_age": "1h"}
    assert check.stderr == ""
    assert "hooks.example" in check.stdout
    assert "s3cret" not in check.stdout
