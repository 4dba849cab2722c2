//! Follows the event of a new file from its bucket to `ingest`, by reading what is configured along
//! the way. No event is sent.

mod matching;

use std::sync::Arc;

use lakemark_core::{Error, Result};
use matching::{admits, selects};
use serde_json::{Value, json};

use super::{Aws, S3Store, Service, Sqs, fault::Fault};

/// What is known of one step of the way. A step that is broken is an error.
pub enum Finding {
    Works,
    /// It says why that could not be told.
    Unknown(String),
}

/// What sends events to the queue.
struct Sender {
    service: &'static str,
    arn: String,
}

/// The steps for files under `source`, by name, as far as one leads to the next.
pub async fn follow_events(
    aws: &Arc<Aws>,
    source: &str,
    queue: Option<&Sqs>,
) -> Vec<(&'static str, Result<Finding>)> {
    let start = async {
        let events = S3Store::new(aws.clone()).events(source).await?;
        let queue = match queue {
            Some(queue) => Some(queue.arn_and_policy().await?),
            None => None,
        };
        let is_another_queue =
            |arn: &String| arn.contains(":sqs:") && queue.iter().any(|(ours, _)| ours != arn);
        if events.has_eventbridge || !events.destinations.iter().all(is_another_queue) {
            return Ok((events, queue));
        }
        Err(Error::blocked(format!(
            "the bucket of {source} sends Lakemark no events, so files wait for the reconciling \
             scan. Turn its EventBridge notifications on, as docs/deployment.md shows"
        )))
    };
    let (events, (queue, policy)) = match start.await {
        Ok((events, Some(queue))) => (events, queue),
        Ok((_, None)) => {
            let why = "they are followed no further than the bucket, since no queue is configured. \
                       Set LAKEMARK_QUEUE_URL to the stack's QueueUrl output";
            return vec![("events", Ok(Finding::Unknown(why.to_owned())))];
        }
        Err(error) => return vec![("events", Err(error))],
    };

    let path = source.trim_start_matches("s3://");
    let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
    let route = Route { aws, bucket, prefix, queue: &queue };
    let relay = events.destinations.iter().find(|arn| !arn.contains(":sqs:"));
    let is_partial = events.destinations.contains(&queue) && !events.hear_all.contains(&queue);
    let at_bucket = match is_partial {
        true => Finding::Unknown(format!(
            "the bucket tells the queue of only some new files under {source}, so any others wait \
             for the reconciling scan. Notify it of s3:ObjectCreated:*, with no narrower filter"
        )),
        false => Finding::Works,
    };
    let mut steps = vec![("events", Ok(at_bucket))];

    let sender = if events.destinations.contains(&queue) {
        let partition = queue.split(':').nth(1).unwrap_or_default();
        Some(Sender { service: "s3", arn: format!("arn:{partition}:s3:::{bucket}") })
    } else {
        let rule = match events.has_eventbridge {
            true => route.rule().await,
            false => Ok(Err(route.no_rule())),
        };
        let (finding, sender) = match (rule, relay) {
            (Ok(Ok(sender)), _) => (Ok(Finding::Works), Some(sender)),
            (Ok(Err(_)), Some(relay)) => {
                let why = format!("the bucket's events go to {relay}, where they are not followed");
                (Ok(Finding::Unknown(why)), None)
            }
            (Ok(Err(broken)), None) => (Err(broken), None),
            (Err(fault), _) => (unread(fault, "the EventBridge rules"), None),
        };
        steps.push(("event rule", finding));
        sender
    };
    steps.extend(sender.map(|sender| ("event queue", route.policy(policy.as_ref(), &sender))));
    steps.push(("ingest trigger", route.trigger().await));
    steps
}

/// Loading needs no permission to read these settings, so the lack of it is no failure.
fn unread(fault: Fault, subject: &str) -> Result<Finding> {
    match fault.is_denial() {
        true => Ok(Finding::Unknown(fault.about(subject).to_string())),
        false => Err(fault.about(subject)),
    }
}

struct Route<'a> {
    aws: &'a Aws,
    bucket: &'a str,
    prefix: &'a str,
    /// Its ARN.
    queue: &'a str,
}

impl Route<'_> {
    fn no_rule(&self) -> Error {
        Error::blocked(format!(
            "no EventBridge rule sends the new files of s3://{}/{} to the queue, so they wait for \
             the reconciling scan. Deploy with the parameters that `lakemark stack` prints",
            self.bucket, self.prefix
        ))
    }

    /// A rule that takes the source's events to the queue, or why none does.
    async fn rule(&self) -> Result<Result<Sender>, Fault> {
        let call = |action, input| self.aws.call(Service::EVENTBRIDGE, action, input);
        // The default bus is the only one that S3 sends to.
        let names = call("ListRuleNamesByTarget", json!({"TargetArn": self.queue})).await?;
        let mut problem = self.no_rule();
        for name in names["RuleNames"].as_array().into_iter().flatten() {
            let rule = call("DescribeRule", json!({"Name": name})).await?;
            let pattern = serde_json::from_str(rule["EventPattern"].as_str().unwrap_or_default());
            if !pattern.is_ok_and(|pattern| selects(&pattern, self.bucket, self.prefix)) {
                continue;
            }
            if rule["State"] != "DISABLED" {
                let arn = rule["Arn"].as_str().unwrap_or_default().to_owned();
                return Ok(Ok(Sender { service: "events", arn }));
            }
            problem = Error::blocked(format!(
                "the EventBridge rule {name} is disabled, so files wait for the reconciling scan. \
                 Run `aws events enable-rule --name {name}`"
            ));
        }
        Ok(Err(problem))
    }

    fn policy(&self, policy: Option<&Value>, sender: &Sender) -> Result<Finding> {
        let (Sender { service, arn }, queue) = (sender, self.queue);
        let remedy = format!("Allow {service}.amazonaws.com sqs:SendMessage on it, from {arn}");
        match policy {
            Some(policy) if admits(policy, queue, service, arn) => Ok(Finding::Works),
            Some(_) => Err(Error::blocked(format!(
                "the policy of the queue {queue} does not let the events in. {remedy}"
            ))),
            None => Ok(Finding::Unknown(format!(
                "the queue {queue} has no policy, so events get in only through a role. {remedy}"
            ))),
        }
    }

    /// Whether Lambda feeds a function from the queue.
    async fn trigger(&self) -> Result<Finding> {
        let queue = self.queue;
        let arn: String = form_urlencoded::byte_serialize(queue.as_bytes()).collect();
        let path = format!("2015-03-31/event-source-mappings?EventSourceArn={arn}");
        let answer =
            self.aws.call_at(Service::LAMBDA, "ListEventSourceMappings", &path, None).await;
        let answer = match answer {
            Ok(answer) => answer,
            Err(fault) => return unread(fault, "the functions' triggers"),
        };

        let is_on = |it: &&Value| !matches!(it["State"].as_str(), Some("Disabled" | "Disabling"));
        let mappings = answer["EventSourceMappings"].as_array().map_or(&[][..], Vec::as_slice);
        let Some(mapping) = mappings.iter().find(is_on).or(mappings.first()) else {
            return Ok(Finding::Unknown(format!(
                "no function of this account takes messages from the queue {queue}. Unless \
                 something else does, deploy the stack again, or correct LAKEMARK_QUEUE_URL"
            )));
        };
        let (function, id) = (&mapping["FunctionArn"], &mapping["UUID"]);
        let update = format!("aws lambda update-event-source-mapping --uuid {id}");
        if !is_on(&mapping) {
            return Err(Error::blocked(format!(
                "the trigger of {function} is disabled, so nothing is loaded. Run `{update} --enabled`"
            )));
        }
        if mapping["FunctionResponseTypes"][0] != "ReportBatchItemFailures" {
            return Err(Error::blocked(format!(
                "the trigger of {function} deletes the messages that fail. Run `{update} \
                 --function-response-types ReportBatchItemFailures`"
            )));
        }
        Ok(Finding::Works)
    }
}
