//! The work queue, and the dead-letter queue behind it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use lakemark_core::{Error, Result, ports::Queue};
use serde_json::{Value, json};

use super::{Aws, Service};

/// The attributes that count messages: visible, being worked on, and delayed.
const COUNTS: [&str; 3] = [
    "ApproximateNumberOfMessages",
    "ApproximateNumberOfMessagesNotVisible",
    "ApproximateNumberOfMessagesDelayed",
];

/// One SQS queue.
pub struct Sqs {
    aws: Arc<Aws>,
    url: String,
}

impl Sqs {
    pub(crate) fn new(aws: Arc<Aws>, url: String) -> Self {
        Self { aws, url }
    }

    async fn call(&self, action: &str, mut input: Value) -> Result<Value> {
        input["QueueUrl"] = self.url.as_str().into();
        self.aws
            .call(Service::SQS, action, input)
            .await
            .map_err(|fault| fault.about(&format!("the queue {}", self.url)))
    }

    async fn attributes(&self) -> Result<Value> {
        Ok(self.call("GetQueueAttributes", json!({"AttributeNames": ["All"]})).await?["Attributes"]
            .take())
    }

    /// Its ARN, and its policy if it has one.
    pub(super) async fn arn_and_policy(&self) -> Result<(String, Option<Value>)> {
        let attributes = self.attributes().await?;
        let policy = attributes["Policy"].as_str().and_then(|it| serde_json::from_str(it).ok());
        Ok((attributes["QueueArn"].as_str().unwrap_or_default().to_owned(), policy))
    }

    /// About how many messages wait or are being worked on.
    pub async fn depth(&self) -> Result<u64> {
        let attributes = self.attributes().await?;
        Ok(COUNTS.iter().filter_map(|name| attributes[name].as_str()?.parse::<u64>().ok()).sum())
    }

    /// Has a message that was received come back after `delay`, and not after the visibility
    /// time-out.
    pub async fn return_after(&self, receipt: &str, delay: Duration) -> Result<()> {
        self.call(
            "ChangeMessageVisibility",
            json!({"ReceiptHandle": receipt, "VisibilityTimeout": delay.as_secs()}),
        )
        .await
        .map(drop)
    }

    /// The queue that takes what this one gives up on, if there is one.
    pub async fn dead_letters(&self) -> Result<Option<Self>> {
        let attributes = self.attributes().await?;
        let policy = attributes["RedrivePolicy"].as_str().unwrap_or_default();
        let policy = serde_json::from_str::<Value>(policy).unwrap_or_default();
        Ok(policy["deadLetterTargetArn"].as_str().and_then(|arn| self.sibling(arn)))
    }

    /// The queue that `arn` names. It must be in this one's account and region, as a dead-letter
    /// queue is, so that their URLs differ only in the name.
    fn sibling(&self, arn: &str) -> Option<Self> {
        let (account, _) = self.url.rsplit_once('/')?;
        let name = arn.rsplit(':').next()?;
        Some(Self::new(self.aws.clone(), format!("{account}/{name}")))
    }

    /// Some messages, or none if the queue is empty.
    async fn receive(&self) -> Result<Vec<Value>> {
        // Without waiting, SQS asks only some of its servers, and may find nothing where there is
        // something.
        let input = json!({
            "MaxNumberOfMessages": 10,
            "WaitTimeSeconds": 1,
            "VisibilityTimeout": 60,
        });
        let received = self.call("ReceiveMessage", input).await?;
        Ok(received["Messages"].as_array().cloned().unwrap_or_default())
    }

    /// Moves the dead letters back into this queue, or with `dry_run` only counts them.
    pub async fn redrive(&self, dry_run: bool) -> Result<u64> {
        let dead = self.dead_letters().await?.ok_or_else(|| {
            Error::blocked(format!(
                "the queue {} has no dead-letter queue. Check `queue_url`",
                self.url
            ))
        })?;
        if dry_run {
            return dead.depth().await;
        }

        let mut moved = 0;
        loop {
            let messages = dead.receive().await?;
            if messages.is_empty() {
                return Ok(moved);
            }
            for message in messages {
                // In this order, a crash repeats a message and cannot lose it.
                self.call("SendMessage", json!({"MessageBody": message["Body"]})).await?;
                dead.call("DeleteMessage", json!({"ReceiptHandle": message["ReceiptHandle"]}))
                    .await?;
                moved += 1;
            }
        }
    }
}

#[async_trait]
impl Queue for Sqs {
    async fn send(&self, body: String, delay: Duration) -> Result<()> {
        // These two are legal in a key and in JSON, but not in a message.
        let body = body.replace('\u{fffe}', "\\ufffe").replace('\u{ffff}', "\\uffff");
        self.call("SendMessage", json!({"MessageBody": body, "DelaySeconds": delay.as_secs()}))
            .await
            .map(drop)
    }
}
