//! The parameters with which `infra/template.yaml` runs a config, and grants its jobs only what they
//! need.

mod prefixes;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use lakemark_core::{
    Error, Result,
    config::{Needs, SecretRef},
    ports::CatalogName,
};
use prefixes::Prefixes;
use serde::Serialize;

use crate::{Project, aws::partition_of};

/// What the lists of ARNs may add to the largest policy, of the 6,144 characters that IAM allows.
const MAX_GRANT_BYTES: usize = 3200;
/// EventBridge's default quota.
const MAX_PATTERN_BYTES: usize = 2048;
/// Lambda unpacks the config's folder here.
const LAYER: &str = "/opt";

/// What a config does not say about the stack that is to run it.
pub struct Deployment {
    pub config: PathBuf,
    /// Each as `name=value`.
    pub variables: Vec<String>,
    pub account: Option<String>,
    pub region: Option<String>,
    pub also_read: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct StackParameters {
    /// Empty ones are here too, since an update keeps the old value of one that is left out.
    pub parameters: BTreeMap<&'static str, String>,
    /// What is granted too widely, or not at all.
    pub warnings: Vec<String>,
}

impl Deployment {
    fn partition(&self) -> &'static str {
        partition_of(self.region.as_deref().unwrap_or_default()).name
    }

    /// `resource` as it is, if it is an ARN already.
    fn arn(&self, service: &str, kind: &str, resource: &str) -> String {
        if resource.starts_with("arn:") {
            return resource.to_owned();
        }
        let [region, account] =
            [&self.region, &self.account].map(|it| it.as_deref().unwrap_or("*"));
        format!("arn:{}:{service}:{region}:{account}:{kind}{resource}", self.partition())
    }

    /// Glue checks a call against the catalog and the database as well as the table.
    fn glue_arns(&self, tables: &BTreeSet<(String, String)>) -> BTreeSet<String> {
        let levels = |(database, table): &(String, String)| {
            ["catalog".into(), format!("database/{database}"), format!("table/{database}/{table}")]
        };
        tables.iter().flat_map(levels).map(|name| self.arn("glue", "", &name)).collect()
    }

    /// Secrets Manager ends an ARN with a dash and six characters. A config may leave those out, and a
    /// secret's own name may end in the same way.
    fn secret_arns(&self, secret: &SecretRef) -> Vec<String> {
        let SecretRef::SecretsManager { id, .. } = secret else { return Vec::new() };
        let may_be_whole = id.starts_with("arn:") && id.rsplit('-').next().map(str::len) == Some(6);
        let partial = self.arn("secretsmanager", "secret:", id) + "-??????";
        may_be_whole.then(|| id.clone()).into_iter().chain([partial]).collect()
    }

    fn config_name(&self) -> Result<String> {
        let name = self.config.file_name().unwrap_or_default().to_string_lossy();
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if is_plain && name.ends_with(".toml") {
            return Ok(name.into_owned());
        }
        Err(Error::config(format!(
            "the stack takes no config named {name:?}. Use ASCII letters, digits, `_`, `.` and `-`, \
             and end with .toml"
        )))
    }

    fn check(&self) -> Result<()> {
        let is_account = |id: &String| id.len() == 12 && id.bytes().all(|it| it.is_ascii_digit());
        let is_in_region = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
        let problem = if !self.account.iter().all(is_account) {
            "--account takes the account's twelve digits"
        } else if !self.region.iter().all(|it| it.contains('-') && it.chars().all(is_in_region)) {
            "--region takes a region's code, such as eu-west-1"
        } else if !self.also_read.iter().all(|it| it.starts_with("s3://")) {
            "--also-read takes a location such as s3://BUCKET/PREFIX/"
        } else if self.variables.iter().any(|it| it.contains(',')) {
            "the stack divides its variables at commas. Set that value under [vars] in the config"
        } else {
            return Ok(());
        };
        Err(Error::config(problem))
    }

    /// Refuses what the functions would not find where they run.
    fn check_job(&self, needs: &Needs) -> Result<()> {
        let is_local =
            |it: &&String| !it.starts_with("s3://") && !CatalogName::is_of_table_bucket(it);
        if let Some(folder) = needs.reads.iter().chain(&needs.writes).find(is_local) {
            return Err(Error::config(format!(
                "{folder} is a folder on this machine, which the functions cannot reach. Use an \
                 s3:// location"
            )));
        }
        for secret in &needs.secrets {
            if let SecretRef::Environment(name) = secret {
                return Err(Error::config(format!(
                    "the functions have no variable {name}. Put that secret in Secrets Manager, and \
                     write \"secretsmanager:ID\" for \"env:{name}\""
                )));
            }
        }
        let config = PathBuf::from(Project::locate(&self.config.to_string_lossy()));
        let is_shipped = |file: &&String| {
            let (file, folder) = (Path::new(file), config.parent().unwrap_or(&config));
            file.starts_with(LAYER) || (file.starts_with(folder) && file.is_file())
        };
        match needs.certificates.iter().find(|file| !is_shipped(file)) {
            Some(file) => Err(Error::config(format!(
                "only the config's folder is deployed, and {file} is not in it. Copy it there, and \
                 give `tls_ca` as a relative path"
            ))),
            None => Ok(()),
        }
    }
}

impl StackParameters {
    pub fn of(project: &Project, deployment: &Deployment) -> Result<Self> {
        deployment.check()?;
        if let Some(key) = project.machine_keys.first() {
            return Err(Error::config(format!(
                "the config sets `{key}`, which would take the place of the stack's own. Take it \
                 out. The CLI reads LAKEMARK_STATE and LAKEMARK_QUEUE_URL, and the parameter \
                 LedgerTable names a ledger that exists already"
            )));
        }
        let mut needs = Needs::default();
        for job in &project.jobs {
            let own =
                Needs::of(job.settings()).and_then(|it| deployment.check_job(&it).map(|()| it));
            needs.merge(own.map_err(|error| error.about(format_args!("job {:?}", job.name())))?);
        }
        needs.reads.extend(deployment.also_read.iter().cloned());

        let mut stack = Self::default();
        stack.set("ConfigFile", [deployment.config_name()?]);
        stack.set("Variables", deployment.variables.iter().cloned());
        stack.set("SecretArns", needs.secrets.iter().flat_map(|it| deployment.secret_arns(it)));
        stack.set("TopicArns", needs.topics.iter().cloned());
        let buses = needs.buses.iter().map(|bus| deployment.arn("events", "event-bus/", bus));
        stack.set("EventBusArns", buses);
        stack.set_table_bucket(&needs);
        stack.set_catalog(&needs, deployment);
        stack.set_buckets(&needs, deployment.partition())?;
        stack.set_events(&needs)?;
        Ok(stack)
    }

    fn set(&mut self, name: &'static str, values: impl IntoIterator<Item = String>) {
        let values = Vec::from_iter(BTreeSet::from_iter(values));
        self.parameters.insert(name, values.join(","));
    }

    /// As a policy's JSON has them, each in quotes.
    fn grant_bytes(&self) -> usize {
        let lists = self.parameters.iter().filter(|(name, _)| name.ends_with("Arns"));
        lists.flat_map(|(_, list)| list.split(',')).map(|arn| arn.len() + 3).sum()
    }

    fn set_table_bucket(&mut self, needs: &Needs) {
        let bucket = |location: &String| {
            let steps: Vec<_> = location.splitn(3, '/').take(2).collect();
            CatalogName::is_of_table_bucket(location).then(|| steps.join("/"))
        };
        let mut buckets = needs.writes.iter().chain(&needs.reads).filter_map(bucket);
        let granted = buckets.next();
        let is_written =
            |name: &&String| needs.writes.iter().any(|it| bucket(it).as_ref() == Some(name));
        self.warnings.extend(granted.iter().filter(|it| !is_written(it)).map(|name| {
            format!(
                "the jobs only read {name}, but TableBucketArn also lets them write there. To avoid \
                 that, clear it, and grant the reads through ExtraPolicyArn"
            )
        }));
        let others: BTreeSet<_> = buckets.filter(|it| Some(it) != granted.as_ref()).collect();
        self.warnings.extend(others.iter().map(|other| {
            format!("the stack grants one table bucket. Grant {other} through ExtraPolicyArn")
        }));
        self.set("TableBucketArn", granted);
    }

    fn set_catalog(&mut self, needs: &Needs, deployment: &Deployment) {
        let Needs { glue_reads, glue_writes, commits_in_glue, .. } = needs;
        let foreign = glue_reads - glue_writes;
        if deployment.also_read.len() < foreign.len() {
            self.warnings.extend(foreign.iter().map(|(database, table)| {
                format!(
                    "only Glue knows where the files of {database}.{table} are. Give the prefix \
                     of each such table with --also-read"
                )
            }));
        }
        let databases: BTreeSet<_> = glue_writes.iter().map(|(database, _)| database).collect();
        let created = databases.iter().find(|name| !name.contains(['*', '-'])).copied();
        self.warnings.extend(databases.iter().filter(|it| Some(**it) != created).map(|database| {
            format!("the stack does not create the Glue database {database}, so it must exist")
        }));

        self.set("GlueDatabase", created.cloned());
        if created.is_none() && !databases.is_empty() {
            // Without a name here, the stack makes no grants on Glue.
            self.set("GlueDatabase", ["lakemark".to_owned()]);
            self.set("CreateGlueDatabase", ["false".to_owned()]);
        }
        self.set("IcebergInGlue", [commits_in_glue.to_string()]);
        self.set("GlueInputArns", deployment.glue_arns(&foreign));
        self.set("GlueArns", deployment.glue_arns(glue_writes));
        // Half the room is kept for the same jobs' prefixes.
        if self.grant_bytes() > MAX_GRANT_BYTES / 2 && glue_writes.len() > databases.len() {
            let whole = databases.iter().map(|&name| (name.clone(), "*".to_owned())).collect();
            self.set("GlueArns", deployment.glue_arns(&whole));
            self.warnings.push(
                "a policy cannot list this many Glue tables, so their whole databases are granted"
                    .to_owned(),
            );
        }
    }

    /// Where the prefixes are too many for a policy, the folders above them are granted.
    fn set_buckets(&mut self, needs: &Needs, partition: &str) -> Result<()> {
        let (all_reads, all_writes) = (Prefixes::of(&needs.reads), Prefixes::of(&needs.writes));
        if all_writes.is_empty() {
            return Err(Error::config("no job has a table. Add one under [jobs.NAME]"));
        }
        let deepest = all_reads.depth().max(all_writes.depth());
        for depth in (0..=deepest).rev() {
            let writes = all_writes.cut_to(depth);
            let reads = all_reads.clone().without(&writes).cut_to(depth);
            // IAM refuses a statement without a resource.
            let reads = if reads.is_empty() { writes.first() } else { reads };
            self.set("SourceBucketArns", reads.bucket_arns(partition));
            self.set("SourceArns", reads.object_arns(partition));
            self.set("LakeBucketArns", writes.bucket_arns(partition));
            self.set("LakeArns", writes.object_arns(partition));
            if self.grant_bytes() > MAX_GRANT_BYTES {
                continue;
            }

            if depth < deepest {
                self.warnings.push(
                    "a policy cannot list this many prefixes, so the folders above them are granted"
                        .to_owned(),
                );
            }
            let only_read = Prefixes::of(&(&needs.reads - &needs.writes));
            for (bucket, key) in only_read.iter().filter(|(it, key)| writes.covers(it, key)) {
                self.warnings.push(format!(
                    "the grant to write the tables also covers the input s3://{bucket}/{key}. Keep \
                     the tables in a folder of their own"
                ));
            }
            self.name_buckets(&reads, &writes);
            return Ok(());
        }
        Err(too_many("buckets, secrets and topics than a policy can list"))
    }

    /// The stack creates a bucket of each kind unless it is told of one. It would let go of those
    /// that it has created, and stop hearing their events, if it were told of them.
    fn name_buckets(&mut self, reads: &Prefixes, writes: &Prefixes) {
        let is_created = |bucket: &str| {
            let ends = ["-landing-", "-lake-"].into_iter().filter_map(|it| bucket.rsplit_once(it));
            ends.filter_map(|(_, end)| end.split_once('-'))
                .any(|(id, _)| id.len() == 12 && id.bytes().all(|it| it.is_ascii_digit()))
        };
        let buckets = [("SourceBucket", reads.buckets()), ("LakeBucket", writes.buckets())];
        for (name, buckets) in buckets {
            if !buckets.iter().any(|bucket| is_created(bucket)) {
                self.set(name, buckets.first().map(|&bucket| bucket.to_owned()));
            }
        }
    }

    fn set_events(&mut self, needs: &Needs) -> Result<()> {
        let watched = Prefixes::of(&needs.watches);
        let patterns = (0..=watched.depth()).rev().map(|it| watched.cut_to(it).event_pattern());
        let pattern = patterns.map(|it| it.to_string()).find(|it| it.len() <= MAX_PATTERN_BYTES);
        self.set(
            "EventPattern",
            [pattern.ok_or_else(|| too_many("buckets than a rule can list"))?],
        );
        Ok(())
    }
}

fn too_many(what: &str) -> Error {
    Error::config(format!(
        "the jobs have more {what}. Divide them among several configs and stacks"
    ))
}
