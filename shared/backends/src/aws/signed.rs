//! Signed calls to the services of which Lakemark uses a call or two. An SDK crate for each would
//! add minutes to a build.

use std::{
    fmt::Display,
    time::{Duration, SystemTime},
};

use aws_config::SdkConfig;
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, error::CredentialsError},
};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use lakemark_core::{Error, ports::Clock};
use serde_json::Value;

use super::{
    ATTEMPTS, Aws, back_off,
    fault::{Fault, no_credentials},
    partition_of,
};
use crate::{SystemClock, variable};

const SIGNED_ATTEMPTS: u32 = ATTEMPTS / 2;
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(120);

/// How to address one service.
#[derive(Clone, Copy)]
pub(crate) struct Service<'a> {
    /// As hosts, signatures and IAM actions spell it.
    name: &'static str,
    /// As `AWS_ENDPOINT_URL_…` spells it.
    id: &'static str,
    /// What precedes the action in `x-amz-target`. Empty for a service that takes forms or paths.
    target: &'static str,
    json_version: &'static str,
    /// Takes the place of the configured one.
    region: Option<&'a str>,
}

impl Service<'static> {
    pub(crate) const EVENTBRIDGE: Self = Self {
        name: "events",
        id: "EVENTBRIDGE",
        target: "AWSEvents",
        json_version: "1.1",
        region: None,
    };
    pub(crate) const GLUE: Self =
        Self { name: "glue", id: "GLUE", target: "AWSGlue", json_version: "1.1", region: None };
    pub(crate) const LAMBDA: Self =
        Self { name: "lambda", id: "LAMBDA", target: "", json_version: "", region: None };
    pub(crate) const S3_TABLES: Self =
        Self { name: "s3tables", id: "S3TABLES", target: "", json_version: "", region: None };
    pub(crate) const SECRETS_MANAGER: Self = Self {
        name: "secretsmanager",
        id: "SECRETS_MANAGER",
        target: "secretsmanager",
        json_version: "1.1",
        region: None,
    };
    pub(crate) const SNS: Self =
        Self { name: "sns", id: "SNS", target: "", json_version: "", region: None };
    pub(crate) const SQS: Self =
        Self { name: "sqs", id: "SQS", target: "AmazonSQS", json_version: "1.0", region: None };

    /// The service in the region of `resource`, if that is an ARN.
    pub(crate) fn of(self, resource: &str) -> Service<'_> {
        let region = resource.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2));
        Service { region: region.filter(|region| !region.is_empty()), ..self }
    }
}

impl Service<'_> {
    fn endpoint(self, config: &SdkConfig, region: &str) -> String {
        let given = variable(&format!("AWS_ENDPOINT_URL_{}", self.id))
            .or(config.endpoint_url().map(str::to_owned));
        given.unwrap_or_else(|| self.standard_endpoint(region, config.use_fips() == Some(true)))
    }

    fn standard_endpoint(self, region: &str, uses_fips: bool) -> String {
        let domain = partition_of(region).domain;
        // In GovCloud, the usual endpoints of these are the FIPS ones.
        let is_always_fips =
            region.starts_with("us-gov-") && ["events", "sns", "sqs"].contains(&self.name);
        let fips = if uses_fips && !is_always_fips { "-fips" } else { "" };
        format!("https://{}{fips}.{region}.{domain}/", self.name)
    }

    /// Reads the body of an error, which is JSON or XML.
    fn refusal(self, action: &str, status: u16, body: &str) -> Fault {
        let json = serde_json::from_str::<Value>(body).unwrap_or_default();
        let qualified_code = json["__type"].as_str().unwrap_or(element(body, "Code"));
        let message = json["message"]
            .as_str()
            .or(json["Message"].as_str())
            .unwrap_or(element(body, "Message"));

        Fault::Refused {
            action: format!("{}:{action}", self.name),
            status,
            code: qualified_code.rsplit('#').next().unwrap_or_default().to_owned(),
            message: message.to_owned(),
        }
    }
}

fn parse(answer: &str) -> Result<Value, Fault> {
    if answer.trim().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(answer).map_err(|_| Fault::Unanswered("its answer is not JSON".to_owned()))
}

/// The text of the first element named `tag`.
fn element<'a>(xml: &'a str, tag: &str) -> &'a str {
    xml.split_once(&format!("<{tag}>"))
        .and_then(|(_, rest)| rest.split('<').next())
        .unwrap_or_default()
}

impl Aws {
    /// Kept until they are about to expire, since a role or a login takes a request to renew.
    async fn credentials(&self) -> Result<Credentials, Error> {
        let mut kept = self.credentials.lock().await;
        let soon = SystemTime::from(SystemClock.now() + RENEW_BEFORE_EXPIRY);
        if let Some(credentials) = &*kept
            && credentials.expiry().is_some_and(|expiry| expiry > soon)
        {
            return Ok(credentials.clone());
        }

        let provider = self.config().await?.credentials_provider().ok_or_else(no_credentials)?;
        match provider.provide_credentials().await {
            Ok(credentials) => Ok(kept.insert(credentials).clone()),
            Err(CredentialsError::ProviderTimedOut(_)) => {
                Err(Error::transient("the source of AWS credentials did not answer in time"))
            }
            // The cause is left out, as it can quote what a credential process printed.
            Err(_) => Err(no_credentials()),
        }
    }

    /// Fails if there are none. Whether AWS accepts them is not asked.
    pub async fn check_credentials(&self) -> Result<(), Error> {
        self.credentials().await.map(drop)
    }

    /// Calls a service that takes JSON.
    pub(crate) async fn call(
        &self,
        service: Service<'_>,
        action: &str,
        input: Value,
    ) -> Result<Value, Fault> {
        let headers = [
            ("content-type", format!("application/x-amz-json-{}", service.json_version)),
            ("x-amz-target", format!("{}.{action}", service.target)),
        ];
        parse(&self.retrying(service, action, ("POST", ""), &headers, input.to_string()).await?)
    }

    /// Calls a service that takes paths: a PUT of `input`, or without one a GET.
    pub(crate) async fn call_at(
        &self,
        service: Service<'_>,
        action: &str,
        path: &str,
        input: Option<Value>,
    ) -> Result<Value, Fault> {
        let headers = [("content-type", "application/json".to_owned())];
        let (method, body) =
            input.map_or(("GET", String::new()), |input| ("PUT", input.to_string()));
        parse(&self.retrying(service, action, (method, path), &headers, body).await?)
    }

    /// Calls a service that takes forms. The first of `fields` is the action.
    pub(crate) async fn call_with_form(
        &self,
        service: Service<'_>,
        fields: &[(&str, &str)],
    ) -> Result<(), Fault> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let headers = [("content-type", "application/x-www-form-urlencoded".to_owned())];
        let (_, action) = fields[0];
        self.retrying(service, action, ("POST", ""), &headers, body).await.map(drop)
    }

    async fn retrying(
        &self,
        service: Service<'_>,
        action: &str,
        route: (&str, &str),
        headers: &[(&str, String)],
        body: String,
    ) -> Result<String, Fault> {
        let mut attempt = 1;
        loop {
            let request = self.signed(service, route, headers, body.clone()).await?;
            let fault = match self.http.send(request).await {
                Ok(answer) if answer.is_success() => return Ok(answer.body),
                Ok(answer) => service.refusal(action, answer.status, &answer.body),
                Err(cause) => Fault::Unanswered(cause),
            };
            if !fault.is_transient() || attempt == SIGNED_ATTEMPTS {
                return Err(fault);
            }
            back_off(attempt).await;
            attempt += 1;
        }
    }

    async fn signed(
        &self,
        service: Service<'_>,
        (method, path): (&str, &str),
        headers: &[(&str, String)],
        body: String,
    ) -> Result<http::Request<String>, Error> {
        let config = self.config().await?;
        let region = service.region.or(config.region().map(AsRef::as_ref)).unwrap_or_default();
        let mut url = service.endpoint(config, region);
        if !path.is_empty() {
            url = format!("{}/{path}", url.trim_end_matches('/'));
        }

        let identity = self.credentials().await?.into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name(service.name)
            .time(SystemClock.now().into())
            .settings(SigningSettings::default());
        let parameters = parameters.build().map_err(Error::bug)?.into();

        let malformed = |cause: &dyn Display| {
            Error::config(format!("the AWS endpoint {url} is malformed: {cause}"))
        };
        let signable = SignableRequest::new(
            method,
            &url,
            headers.iter().map(|(name, value)| (*name, value.as_str())),
            SignableBody::Bytes(body.as_bytes()),
        );
        let (signature, _) = signable
            .and_then(|signable| sign(signable, &parameters))
            .map_err(|cause| malformed(&cause))?
            .into_parts();

        let mut request = headers
            .iter()
            .fold(http::Request::builder().method(method).uri(&url), |request, (name, value)| {
                request.header(*name, value)
            })
            .body(body)
            .map_err(|cause| malformed(&cause))?;
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_follow_the_partition_and_the_fips_setting() {
        for (service, region, uses_fips, host) in [
            (Service::GLUE, "eu-west-1", false, "glue.eu-west-1.amazonaws.com"),
            (Service::GLUE, "us-east-1", true, "glue-fips.us-east-1.amazonaws.com"),
            (Service::GLUE, "us-gov-west-1", true, "glue-fips.us-gov-west-1.amazonaws.com"),
            (Service::SQS, "us-gov-west-1", true, "sqs.us-gov-west-1.amazonaws.com"),
            (Service::SNS, "cn-north-1", false, "sns.cn-north-1.amazonaws.com.cn"),
            (Service::SQS, "eusc-de-east-1", false, "sqs.eusc-de-east-1.amazonaws.eu"),
        ] {
            assert_eq!(service.standard_endpoint(region, uses_fips), format!("https://{host}/"));
        }
    }
}
