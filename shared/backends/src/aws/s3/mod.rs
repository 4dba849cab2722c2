//! S3 as a store.

mod events;
mod headers;
mod upload;

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use aws_sdk_s3::{
    Client,
    config::{self, RequestChecksumCalculation, ResponseChecksumValidation},
    operation::{get_object::GetObjectOutput, list_objects_v2::ListObjectsV2Output},
    primitives::DateTime,
    types::{Delete, EncodingType, ObjectIdentifier},
};
use bytes::{Bytes, BytesMut};

use headers::PolicyHeaders;
use lakemark_core::{
    Error, ErrorKind, Result,
    ports::{Creation, Object, Page, Store, Time, Upload},
};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio::sync::OnceCell;
use upload::S3Upload;

use super::{ATTEMPTS, Aws, back_off, fault::Fault, timeouts};
use crate::{IfExists, variable, with_causes};

const KEYS_PER_DELETE: usize = 1000;
/// A request that sends more than this, or has S3 copy or join it, may take longer to be answered.
const TRANSFER_BYTES: usize = 256 << 10;
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);

/// Locations are `s3://bucket/key`, and a fingerprint is an object's size and ETag.
pub struct S3Store {
    aws: Arc<Aws>,
    client: OnceCell<Client>,
}

/// Overrides the usual time-out for one request.
fn for_transfer() -> config::Builder {
    config::Builder::default().timeout_config(timeouts(TRANSFER_TIMEOUT))
}

/// The bucket and the key.
fn split(location: &str) -> (&str, &str) {
    let rest = location.strip_prefix("s3://").unwrap_or(location);
    rest.split_once('/').unwrap_or((rest, ""))
}

fn object(
    location: String,
    etag: Option<&str>,
    size: Option<i64>,
    modified: Option<&DateTime>,
) -> Object {
    let size = size.unwrap_or(0).unsigned_abs();
    let modified = modified.and_then(|time| Time::from_timestamp(time.secs(), 0));
    Object {
        location,
        size,
        fingerprint: format!("{size}:{}", etag.unwrap_or_default().trim_matches('"')),
        modified: modified.unwrap_or_default(),
        real_location: None,
    }
}

/// Sorts a failed read by what it says of the file: changed, missing, unreadable, or nothing.
fn read_failed(fault: Fault, location: &str) -> Error {
    let is_encryption = fault.has_code(&["InvalidRequest", "KMS."]) && !fault.is_transient();
    match fault.status() {
        Some(412 | 416) => {
            Error::new(ErrorKind::Changed, format!("{location} changed while it was being read"))
        }
        Some(404) if !fault.has_code(&["NoSuchBucket"]) => {
            Error::new(ErrorKind::Missing, format!("{location} does not exist"))
        }
        _ if fault.has_code(&["InvalidObjectState"]) => Error::new(
            ErrorKind::Unreadable,
            format!("{location} is archived. Restore it, and the next scan loads it"),
        ),
        _ if fault.is_denial() || is_encryption => {
            Error::new(ErrorKind::Unreadable, fault.about(location).to_string())
        }
        _ => fault.about(location),
    }
}

impl S3Store {
    pub fn new(aws: Arc<Aws>) -> Self {
        Self { aws, client: OnceCell::new() }
    }

    async fn client(&self) -> Result<&Client> {
        let build = async || {
            let config = self.aws.config().await?;
            let is_look_alike =
                config.endpoint_url().is_some() || variable("AWS_ENDPOINT_URL_S3").is_some();
            let accelerates =
                variable("LAKEMARK_S3_ACCELERATE").is_some_and(|value| value == "true");
            if accelerates && config.use_fips() == Some(true) {
                return Err(Error::config(
                    "S3 has no FIPS endpoint with Transfer Acceleration. Turn one of them off",
                ));
            }
            // A ranged read has no checksum to validate, and some look-alikes send the whole
            // object's.
            let builder = config::Builder::from(config)
                .interceptor(PolicyHeaders::from_environment()?)
                .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
            Ok(Client::from_conf(
                builder.force_path_style(is_look_alike).accelerate(accelerates).build(),
            ))
        };
        self.client.get_or_try_init(build).await
    }

    /// Deletes no more keys than one call takes.
    async fn delete_some(&self, bucket: &str, keys: &[ObjectIdentifier]) -> Result<()> {
        let client = self.client().await?;
        let location = |key: &str| format!("s3://{bucket}/{key}");
        let delete = Delete::builder()
            .set_objects(Some(keys.to_vec()))
            .quiet(true)
            .build()
            .map_err(Error::bug)?;
        let answer = client
            .delete_objects()
            .bucket(bucket)
            .delete(delete)
            .send()
            .await
            .map_err(|error| Fault::of("s3:DeleteObject", &error).about(&location("")))?;

        // The failures of single keys come inside a 200.
        let failure = answer.errors().iter().find(|failure| failure.code() != Some("NoSuchKey"));
        let Some(failure) = failure else { return Ok(()) };
        let fault = Fault::Refused {
            action: "s3:DeleteObject".to_owned(),
            status: 400,
            code: failure.code().unwrap_or_default().to_owned(),
            message: failure.message().unwrap_or_default().to_owned(),
        };
        Err(fault.about(&location(failure.key().unwrap_or_default())))
    }
}

/// The `Range` header for the rest of `range`, or of the whole object, after `received` bytes.
fn range_header(range: Option<&Range<u64>>, received: u64) -> Option<String> {
    match range {
        Some(range) => Some(format!("bytes={}-{}", range.start + received, range.end - 1)),
        None if received > 0 => Some(format!("bytes={received}-")),
        None => None,
    }
}

/// Appends the body of `answer` to `bytes`. If it breaks, what came is kept, and the error says
/// why.
async fn receive(mut answer: GetObjectOutput, bytes: &mut BytesMut) -> Result<(), String> {
    let length = answer.content_length.map(|length| bytes.len() + length as usize);
    bytes.reserve(length.unwrap_or(0).saturating_sub(bytes.len()));
    loop {
        match answer.body.try_next().await {
            Ok(Some(piece)) => bytes.extend_from_slice(&piece),
            _ if length == Some(bytes.len()) => return Ok(()),
            Ok(None) if length.is_none() => return Ok(()),
            Ok(None) => return Err("its body was cut short".to_owned()),
            Err(error) => return Err(with_causes(&error)),
        }
    }
}

/// Listings and notification filters spell a space as `+`.
fn form_decoded(key: &str) -> String {
    percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned()
}

/// `Existed` only if the object at `location` was to be kept.
async fn put(
    client: &Client,
    location: &str,
    bytes: Bytes,
    if_exists: IfExists,
) -> Result<Creation> {
    let (bucket, key) = split(location);
    let mut attempt = 1;
    loop {
        let request = client
            .put_object()
            .bucket(bucket)
            .key(key)
            .set_if_none_match((if_exists == IfExists::Keep).then(|| "*".to_owned()))
            .body(bytes.clone().into())
            .customize();
        let is_large = bytes.len() > TRANSFER_BYTES;
        let request = if is_large { request.config_override(for_transfer()) } else { request };
        let fault = match request.send().await {
            Ok(_) => return Ok(Creation::Created),
            Err(error) => Fault::of("s3:PutObject", &error),
        };

        match fault.status() {
            Some(412) => return Ok(Creation::Existed),
            // Another conditional write was in flight. The SDK does not try again.
            Some(409) if attempt < ATTEMPTS => back_off(attempt).await,
            _ => return Err(fault.about(location)),
        }
        attempt += 1;
    }
}

fn listed_location(bucket: &str, key: &str, page: &ListObjectsV2Output) -> String {
    let key = if page.encoding_type.is_some() { form_decoded(key) } else { key.to_owned() };
    format!("s3://{bucket}/{key}")
}

#[async_trait]
impl Store for S3Store {
    async fn list(&self, prefix: &str, after: Option<&str>, page: Option<&str>) -> Result<Page> {
        let (bucket, key) = split(prefix);
        let request = self
            .client()
            .await?
            .list_objects_v2()
            .bucket(bucket)
            .prefix(key)
            .encoding_type(EncodingType::Url)
            .set_start_after(after.map(|after| split(after).1.to_owned()))
            .set_continuation_token(page.map(str::to_owned));
        let answer = request
            .send()
            .await
            .map_err(|error| Fault::of("s3:ListBucket", &error).about(prefix))?;

        let objects = answer.contents().iter().map(|listed| {
            object(
                listed_location(bucket, listed.key().unwrap_or_default(), &answer),
                listed.e_tag(),
                listed.size,
                listed.last_modified(),
            )
        });
        let has_more = answer.is_truncated == Some(true);
        let next = if has_more { answer.next_continuation_token.clone() } else { None };
        Ok(Page { objects: objects.collect(), next })
    }

    async fn children(&self, folder: &str) -> Result<Vec<String>> {
        let (bucket, key) = split(folder);
        let request = self.client().await?.list_objects_v2().bucket(bucket).prefix(key);
        let mut pages =
            request.delimiter("/").encoding_type(EncodingType::Url).into_paginator().send();
        let mut children = Vec::new();
        while let Some(page) = pages.next().await {
            let page = page.map_err(|error| Fault::of("s3:ListBucket", &error).about(folder))?;
            let files = page.contents().iter().filter_map(|file| file.key());
            let folders = page.common_prefixes().iter().filter_map(|folder| folder.prefix());
            children.extend(files.chain(folders).map(|key| listed_location(bucket, key, &page)));
        }
        Ok(children)
    }

    /// A prefix needs no making, and the listing will name a missing bucket.
    async fn check(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn stat(&self, location: &str) -> Result<Option<Object>> {
        let (bucket, key) = split(location);
        let answer = self.client().await?.head_object().bucket(bucket).key(key).send().await;
        match answer.map_err(|error| Fault::of("s3:GetObject and s3:ListBucket", &error)) {
            Ok(head) => Ok(Some(object(
                location.to_owned(),
                head.e_tag(),
                head.content_length,
                head.last_modified(),
            ))),
            Err(fault) if fault.status() == Some(404) => Ok(None),
            Err(fault) => Err(fault.about(location)),
        }
    }

    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        let (bucket, key) = split(location);
        let client = self.client().await?;
        let mut etag = pinned
            .and_then(|fingerprint| fingerprint.split_once(':'))
            .map(|(_, etag)| format!("\"{etag}\""));
        let mut bytes = BytesMut::new();
        let mut attempt = 1;

        // A body that breaks is continued from where it broke, in the same version.
        loop {
            let request = client
                .get_object()
                .bucket(bucket)
                .key(key)
                .set_if_match(etag.clone())
                .set_range(range_header(range.as_ref(), bytes.len() as u64));
            let mut answer = request
                .send()
                .await
                .map_err(|error| read_failed(Fault::of("s3:GetObject", &error), location))?;
            etag = etag.or(answer.e_tag.take());

            let Err(cause) = receive(answer, &mut bytes).await else { return Ok(bytes.freeze()) };
            if attempt == ATTEMPTS {
                return Err(Fault::Unanswered(cause).about(location));
            }
            back_off(attempt).await;
            attempt += 1;
        }
    }

    async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        put(self.client().await?, location, bytes, IfExists::Replace).await.map(drop)
    }

    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation> {
        put(self.client().await?, location, bytes, IfExists::Keep).await
    }

    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>> {
        let has_checksums = self.aws.config().await?.request_checksum_calculation()
            != Some(RequestChecksumCalculation::WhenRequired);
        Ok(Box::new(S3Upload::new(self.client().await?.clone(), location, has_checksums)))
    }

    async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let (from_bucket, from_key) = split(from);
        let (bucket, key) = split(to);
        let source = format!(
            "{from_bucket}/{}",
            utf8_percent_encode(from_key, NON_ALPHANUMERIC).to_string().replace("%2F", "/")
        );

        let request =
            self.client().await?.copy_object().copy_source(source).bucket(bucket).key(key);
        let request = request.customize().config_override(for_transfer());
        match request.send().await.map_err(|error| Fault::of("s3:PutObject", &error)) {
            Ok(_) => Ok(()),
            Err(fault) if fault.status() == Some(404) => Err(read_failed(fault, from)),
            Err(fault) => Err(fault.about(to)),
        }
    }

    async fn delete(&self, locations: &[String]) -> Result<()> {
        let mut by_bucket = BTreeMap::<_, Vec<_>>::new();
        for (bucket, key) in locations.iter().map(|location| split(location)) {
            by_bucket
                .entry(bucket)
                .or_default()
                .push(ObjectIdentifier::builder().key(key).build().map_err(Error::bug)?);
        }

        for (bucket, keys) in by_bucket {
            for some in keys.chunks(KEYS_PER_DELETE) {
                self.delete_some(bucket, some).await?;
            }
        }
        Ok(())
    }
}
