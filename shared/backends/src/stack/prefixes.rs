//! S3 prefixes, as IAM's resources and as EventBridge's patterns.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

/// Buckets with the start of their keys, none of which is within another.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Prefixes(Vec<(String, String)>);

impl Prefixes {
    /// Leaves out what is not in S3.
    pub(super) fn of<'a>(locations: impl IntoIterator<Item = &'a String>) -> Self {
        let split = |location: &'a String| {
            let path = location.strip_prefix("s3://")?;
            let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
            Some((bucket.to_owned(), key.to_owned()))
        };
        Self::outermost(locations.into_iter().filter_map(split).collect())
    }

    fn outermost(sorted: BTreeSet<(String, String)>) -> Self {
        let mut all = Vec::from_iter(sorted);
        all.dedup_by(|later, earlier| later.0 == earlier.0 && later.1.starts_with(&earlier.1));
        Self(all)
    }

    fn mapped(&self, shorten: impl Fn(&str) -> &str) -> Self {
        let each = self.0.iter().map(|(bucket, key)| (bucket.clone(), shorten(key).to_owned()));
        Self::outermost(each.collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The most folders that one of them names, counting one of which it has only the start.
    pub(super) fn depth(&self) -> usize {
        self.0.iter().map(|(_, key)| key.split_terminator('/').count()).max().unwrap_or(0)
    }

    /// Each cut to its first `depth` folders.
    pub(super) fn cut_to(&self, depth: usize) -> Self {
        self.mapped(|key| &key[..key.split_inclusive('/').take(depth).map(str::len).sum()])
    }

    pub(super) fn covers(&self, bucket: &str, key: &str) -> bool {
        self.0.iter().any(|own| own.0 == bucket && key.starts_with(&own.1))
    }

    pub(super) fn without(mut self, others: &Self) -> Self {
        self.0.retain(|(bucket, key)| !others.covers(bucket, key));
        self
    }

    pub(super) fn first(&self) -> Self {
        Self(self.0.iter().take(1).cloned().collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(bucket, key)| (bucket.as_str(), key.as_str()))
    }

    pub(super) fn buckets(&self) -> BTreeSet<&str> {
        self.iter().map(|(bucket, _)| bucket).collect()
    }

    pub(super) fn bucket_arns(&self, partition: &str) -> Vec<String> {
        self.buckets().iter().map(|bucket| format!("arn:{partition}:s3:::{bucket}")).collect()
    }

    /// A comma would divide the list, and IAM gives `*` and `$` a meaning. `?` matches any one
    /// character.
    pub(super) fn object_arns(&self, partition: &str) -> Vec<String> {
        let arn = |(bucket, key): (&str, &str)| {
            format!("arn:{partition}:s3:::{bucket}/{}*", key.replace([',', '*', '$'], "?"))
        };
        self.iter().map(arn).collect()
    }

    /// Matches the events of their new objects. AWS does not say whether an event's key is
    /// URL-encoded, so a prefix ends where the two spellings would differ.
    pub(super) fn event_pattern(&self) -> Value {
        let is_encoded = |c: char| !c.is_ascii_alphanumeric() && !"/_.-".contains(c);
        let plain = self.mapped(|key| key.split(is_encoded).next().unwrap_or_default());
        let mut by_bucket = BTreeMap::<_, Vec<_>>::new();
        for (bucket, key) in plain.iter() {
            let prefix = (!key.is_empty()).then(|| json!({"prefix": key}));
            by_bucket.entry(bucket).or_default().extend(prefix);
        }

        let detail = |(bucket, keys): (&str, Vec<Value>)| match keys.is_empty() {
            true => json!({"bucket": {"name": [bucket]}}),
            false => json!({"bucket": {"name": [bucket]}, "object": {"key": keys}}),
        };
        let details: Vec<_> = by_bucket.into_iter().map(detail).collect();
        let detail = match &details[..] {
            // The stack always has the rule, and no bucket has this name.
            [] => json!({"bucket": {"name": ["-"]}}),
            [only] => only.clone(),
            _ => json!({"$or": details}),
        };
        json!({"source": ["aws.s3"], "detail-type": ["Object Created"], "detail": detail})
    }
}
