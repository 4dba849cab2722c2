//! AWS: one configuration, loaded on first use, and a client for each service.

mod catalogs;
mod dynamodb;
mod fault;
mod glue;
mod partition;
mod route;
mod s3;
mod s3_tables;
mod signed;
mod sqs;

use std::time::Duration;

use aws_config::{
    BehaviorVersion, SdkConfig, retry::RetryConfig,
    stalled_stream_protection::StalledStreamProtectionConfig, timeout::TimeoutConfig,
};
use aws_credential_types::Credentials;
pub(crate) use catalogs::Catalogs;
pub use dynamodb::DynamoLedger;
use lakemark_core::{Error, Result};
pub(crate) use partition::partition_of;
pub use route::{Finding, follow_events};
pub use s3::S3Store;
pub(crate) use s3_tables::{S3Tables, TableBuckets};
pub(crate) use signed::Service;
pub use sqs::Sqs;
use tokio::sync::{Mutex, OnceCell};

use crate::http::{Http, sdk_client};

/// How often a call is tried, the first time included.
const ATTEMPTS: u32 = 6;
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_DOUBLINGS: u32 = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Short enough for a second try within the time that an invocation keeps for wrapping up.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a transfer may stand still.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

/// What the clients share. Nothing is loaded until one is used, so folders need no credentials.
#[derive(Default)]
pub struct Aws {
    config: OnceCell<SdkConfig>,
    /// For the calls that are signed here, and not by the SDK.
    credentials: Mutex<Option<Credentials>>,
    pub(crate) http: Http,
}

/// The SDK's own defaults wait minutes for an answer, or for ever.
fn timeouts(for_answer: Duration) -> TimeoutConfig {
    TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_attempt_timeout(for_answer)
        .build()
}

/// The pause before the try after `attempt`.
async fn back_off(attempt: u32) {
    let pause = FIRST_BACKOFF * (1 << attempt.min(MAX_DOUBLINGS));
    let jitter = 0.5 + fastrand::f64();
    tokio::time::sleep(pause.mul_f64(jitter)).await;
}

async fn load_config() -> SdkConfig {
    let retries =
        RetryConfig::standard().with_max_attempts(ATTEMPTS).with_initial_backoff(FIRST_BACKOFF);
    let stalls = StalledStreamProtectionConfig::enabled().grace_period(STALL_TIMEOUT).build();
    aws_config::defaults(BehaviorVersion::v2026_12_14())
        .http_client(sdk_client())
        .retry_config(retries)
        .timeout_config(timeouts(ANSWER_TIMEOUT))
        .stalled_stream_protection(stalls)
        .load()
        .await
}

impl Aws {
    async fn config(&self) -> Result<&SdkConfig> {
        let config = self.config.get_or_init(load_config).await;
        if config.region().is_none() {
            return Err(Error::blocked(
                "no AWS region is configured. Set AWS_REGION, or AWS_PROFILE to a profile with \
                 credentials and a region",
            ));
        }
        Ok(config)
    }
}
