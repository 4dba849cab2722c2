//! Where a bucket sends its events, which `doctor` checks.

use aws_sdk_s3::types::{Event, FilterRule, NotificationConfigurationFilter};
use lakemark_core::Result;

use super::{Fault, S3Store, form_decoded, split};

/// Who hears of new objects under a prefix.
pub(crate) struct BucketEvents {
    pub(crate) has_eventbridge: bool,
    /// The ARNs of queues, topics and functions.
    pub(crate) destinations: Vec<String>,
    /// Those of them that hear of every new object, whatever its name and however it is made.
    pub(crate) hear_all: Vec<String>,
}

impl S3Store {
    /// Reads the notification rules of `location`'s bucket.
    pub(crate) async fn events(&self, location: &str) -> Result<BucketEvents> {
        let (bucket, prefix) = split(location);
        let request = self.client().await?.get_bucket_notification_configuration().bucket(bucket);
        let answer = request
            .send()
            .await
            .map_err(|error| Fault::of("s3:GetBucketNotification", &error).about(location))?;

        let queues = answer
            .queue_configurations()
            .iter()
            .map(|rule| (rule.queue_arn(), rule.events(), rule.filter()));
        let topics = answer
            .topic_configurations()
            .iter()
            .map(|rule| (rule.topic_arn(), rule.events(), rule.filter()));
        let functions = answer
            .lambda_function_configurations()
            .iter()
            .map(|rule| (rule.lambda_function_arn(), rule.events(), rule.filter()));
        let rules: Vec<_> = queues
            .chain(topics)
            .chain(functions)
            .filter(|(_, events, filter)| {
                events.iter().any(is_creation) && reaches(*filter, prefix)
            })
            .collect();
        let destinations = rules.iter().map(|(arn, ..)| (*arn).to_owned()).collect();
        let whole = rules
            .iter()
            .filter(|(_, events, filter)| has_every_creation(events) && covers(*filter, prefix));
        let hear_all = whole.map(|(arn, ..)| (*arn).to_owned()).collect();

        let has_eventbridge = answer.event_bridge_configuration().is_some();
        Ok(BucketEvents { has_eventbridge, destinations, hear_all })
    }
}

fn is_creation(event: &Event) -> bool {
    event.as_str().starts_with("s3:ObjectCreated")
}

fn has_every_creation(events: &[Event]) -> bool {
    let has =
        |kind| events.iter().any(|it| it.as_str().strip_prefix("s3:ObjectCreated:") == Some(kind));
    has("*") || ["Put", "Post", "Copy", "CompleteMultipartUpload"].into_iter().all(has)
}

/// Whether a notification's filter lets through every key that starts with `prefix`.
fn covers(filter: Option<&NotificationConfigurationFilter>, prefix: &str) -> bool {
    let mut rules =
        filter.and_then(|filter| filter.key()).into_iter().flat_map(|key| key.filter_rules());
    rules.all(|rule| {
        let wanted = form_decoded(rule.value().unwrap_or_default());
        wanted.is_empty() || (is_on_prefix(rule) && prefix.starts_with(&wanted))
    })
}

fn is_on_prefix(rule: &FilterRule) -> bool {
    rule.name().is_some_and(|name| name.as_str().eq_ignore_ascii_case("prefix"))
}

/// Whether a notification's filter lets through any key that starts with `prefix`.
fn reaches(filter: Option<&NotificationConfigurationFilter>, prefix: &str) -> bool {
    let Some(key) = filter.and_then(|filter| filter.key()) else { return true };
    key.filter_rules()
        .iter()
        .filter(|rule| is_on_prefix(rule))
        .map(|rule| form_decoded(rule.value().unwrap_or_default()))
        .all(|wanted| wanted.starts_with(prefix) || prefix.starts_with(&wanted))
}
