//! The `ingest` function.

use std::{
    cell::RefCell,
    collections::{BTreeSet, VecDeque},
    pin::pin,
    time::Duration,
};

use aws_lambda_events::sqs::{SqsEvent, SqsMessage};
use futures::{StreamExt, future::join_all, stream};
use lakemark_core::{Error, Result, Work, ports::Queue};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    event::{Event, typed},
    invocation::Invocation,
};

/// After this, the rest of a batch of work goes back to the queue, for other workers to do side by
/// side.
const TIME_FOR_A_BATCH: Duration = Duration::from_secs(10);
const CONCURRENT_SENDS: usize = 16;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(55);

pub(crate) async fn handle(invocation: &Invocation<'_>, payload: Value) -> Result<Value> {
    if payload["Records"][0]["eventSource"] == "aws:sqs" {
        let SqsEvent { records, .. } = typed(payload)?;
        return Ok(Messages::new(invocation, &records).handle().await);
    }

    let mut runs = Vec::new();
    match Event::of(payload)? {
        Event::Work(work) => invocation.drive(vec![work], &mut runs).await?,
        Event::Files(locations) => {
            // One job's fault keeps no other from its files.
            let mut outcome = Ok(());
            for (job, locations) in invocation.addressed(locations, String::as_str) {
                outcome = outcome.and(invocation.arrive(job, locations, &mut runs).await);
            }
            outcome?;
        }
    }
    Ok(json!({"runs": runs}))
}

/// One batch from SQS. A message is known by its index.
struct Messages<'a> {
    invocation: &'a Invocation<'a>,
    messages: &'a [SqsMessage],
    /// The work that nobody has begun.
    waiting: RefCell<VecDeque<(usize, Work)>>,
    failed: RefCell<BTreeSet<usize>>,
}

impl<'a> Messages<'a> {
    fn new(invocation: &'a Invocation<'a>, messages: &'a [SqsMessage]) -> Self {
        Self { invocation, messages, waiting: RefCell::default(), failed: RefCell::default() }
    }

    /// Returns the partial batch response.
    async fn handle(self) -> Value {
        let mut files = Vec::new();
        for index in 0..self.messages.len() {
            match Event::of_text(self.body(index)) {
                Ok(Event::Files(found)) => files.extend(found.into_iter().map(|one| (index, one))),
                Ok(Event::Work(work)) => self.waiting.borrow_mut().push_back((index, work)),
                Err(error) => self.fail(index, &error),
            }
        }

        let mut working = pin!(self.work(&files));
        if timeout(TIME_FOR_A_BATCH, &mut working).await.is_err() {
            futures::join!(self.return_waiting(), working);
        }

        let failed: Vec<_> = self.failed.take().into_iter().map(|at| &self.messages[at]).collect();
        self.invocation.metrics.count_failures(failed.len() as u64);
        join_all(failed.iter().map(|message| self.hasten_retry(message))).await;
        let failures = failed.iter().map(|message| json!({"itemIdentifier": message.message_id}));
        json!({"batchItemFailures": failures.collect::<Vec<_>>()})
    }

    async fn work(&self, files: &[(usize, String)]) {
        let invocation = self.invocation;
        self.load(files).await;

        // Something is done in each invocation, however late.
        let mut has_worked = !files.is_empty();
        loop {
            if has_worked && invocation.deadline.is_reached_at(invocation.now()) {
                self.return_waiting().await;
            }
            let Some((index, work)) = self.waiting.borrow_mut().pop_front() else { return };
            if let Err(error) = invocation.drive(vec![work], &mut Vec::new()).await {
                self.fail(index, &error);
            }
            has_worked = true;
        }
    }

    fn body(&self, index: usize) -> &'a str {
        self.messages[index].body.as_deref().unwrap_or_default()
    }

    fn fail(&self, index: usize, error: &Error) {
        tracing::error!(message_id = self.messages[index].message_id, "{error}");
        self.failed.borrow_mut().insert(index);
    }

    /// A job loads the files of all the messages together, so that they share a batch and its data
    /// files.
    async fn load(&self, files: &[(usize, String)]) {
        for (job, files) in self.invocation.addressed(files.to_vec(), |(_, location)| location) {
            let (indices, locations): (Vec<_>, Vec<_>) = files.into_iter().unzip();
            if let Err(error) = self.invocation.arrive(job, locations, &mut Vec::new()).await {
                for index in indices {
                    self.fail(index, &error);
                }
            }
        }
    }

    /// With no queue, the work stays here.
    async fn return_waiting(&self) {
        let Some(queue) = &self.invocation.project.queue else { return };
        let send = async |(index, _)| {
            if let Err(error) = queue.send(self.body(index).to_owned(), Duration::ZERO).await {
                self.fail(index, &error);
            }
        };
        stream::iter(self.waiting.take()).for_each_concurrent(CONCURRENT_SENDS, send).await;
    }

    /// Left alone, a message would come back only after the visibility time-out, which is longer
    /// than any invocation.
    async fn hasten_retry(&self, message: &SqsMessage) {
        let Some(queue) = &self.invocation.project.queue else { return };
        let Some(receipt) = &message.receipt_handle else { return };
        let receipts = message.attributes.get("ApproximateReceiveCount");
        let receipts: u32 = receipts.and_then(|count| count.parse().ok()).unwrap_or(1);
        let delay = LAST_RETRY.min(FIRST_RETRY * (1 << receipts.saturating_sub(1).min(5)));
        if let Err(error) = queue.return_after(receipt, delay).await {
            tracing::warn!("a message will wait for its visibility time-out: {error}");
        }
    }
}
