//! Where a bucket sends its events, which `doctor` checks.

use aws_sdk_s3::types::{Event, NotificationConfigurationFilter};
use lakemark_core::Result;

use super::{Fault, S3Store, form_decoded, split};

/// Who hears of new objects under a prefix.
pub(crate) struct BucketEvents {
    pub(crate) has_eventbridge: bool,
    /// The ARNs of queues, topics and functions.
    pub(crate) destinations: Vec<String>,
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
        let destinations = queues
            .chain(topics)
            .chain(functions)
            .filter(|(_, events, filter)| {
                events.iter().any(is_creation) && reaches(*filter, prefix)
            })
            .map(|(arn, ..)| arn.to_owned())
            .collect();

        let has_eventbridge = answer.event_bridge_configuration().is_some();
        Ok(BucketEvents { has_eventbridge, destinations })
    }
}

fn is_creation(event: &Event) -> bool {
    event.as_str().starts_with("s3:ObjectCreated")
}

/// Whether a notification's filter lets through any key that starts with `prefix`.
fn reaches(filter: Option<&NotificationConfigurationFilter>, prefix: &str) -> bool {
    let Some(key) = filter.and_then(|filter| filter.key()) else { return true };
    key.filter_rules()
        .iter()
        .filter(|rule| rule.name().is_some_and(|name| name.as_str().eq_ignore_ascii_case("prefix")))
        .map(|rule| form_decoded(rule.value().unwrap_or_default()))
        .all(|wanted| wanted.starts_with(prefix) || prefix.starts_with(&wanted))
}
