//! Sorting AWS's failures by their remedy.

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use lakemark_core::Error;

use crate::{variable, with_causes};

// Parts of error codes, since each service spells its own differently.
const PASSING: [&str; 9] = [
    "Throttl",
    "SlowDown",
    "ThroughputExceeded",
    "RequestLimitExceeded",
    "RequestTimeout",
    "Conflict",
    "ConcurrentModification",
    "OperationAborted",
    "Internal",
];
const BAD_CREDENTIALS: [&str; 7] = [
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidSignature",
    "ExpiredToken",
    "InvalidToken",
    "UnrecognizedClient",
    "InvalidClientTokenId",
];
const ABSENT: [&str; 3] = ["NotFound", "NonExistent", "DoesNotExist"];

/// A call that did not succeed.
pub(crate) enum Fault {
    /// The service answered.
    Refused { action: String, status: u16, code: String, message: String },
    /// No usable answer came, so a write may have landed.
    Unanswered(String),
    /// The call could not be made.
    Other(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(super) fn no_credentials() -> Error {
    Error::blocked(
        "no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and \
         AWS_SECRET_ACCESS_KEY, or log in with `aws sso login`",
    )
}

/// S3 denies a request that lacks a header as it denies one that lacks a permission.
fn header_advice(action: &str) -> &'static str {
    match action {
        "s3:PutObject" => {
            ". If the bucket's policy demands an encryption header, set LAKEMARK_S3_ENCRYPTION"
        }
        "s3:ListBucket" => ". If the requester must pay, set LAKEMARK_S3_REQUESTER_PAYS=true",
        _ => "",
    }
}

impl Fault {
    /// `action` is the IAM action that the call needs.
    pub(super) fn of<E: ProvideErrorMetadata + std::error::Error + 'static>(
        action: &str,
        error: &SdkError<E, HttpResponse>,
    ) -> Self {
        match error {
            SdkError::ServiceError(refusal) => {
                let code = error.code().unwrap_or_default().to_owned();
                let message = error.message().unwrap_or_default().to_owned();
                Self::Refused {
                    action: action.to_owned(),
                    status: refusal.raw().status().as_u16(),
                    code,
                    message,
                }
            }
            _ if with_causes(error).to_lowercase().contains("credential") => {
                no_credentials().into()
            }
            SdkError::ConstructionFailure(_) => {
                Error::config(format!("{action} cannot be asked for: {}", with_causes(error)))
                    .into()
            }
            _ => Self::Unanswered(with_causes(error)),
        }
    }

    pub(super) fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    /// Whether the error code contains any of `parts`.
    pub(super) fn has_code(&self, parts: &[&str]) -> bool {
        matches!(self, Self::Refused { code, .. } if parts.iter().any(|part| code.contains(part)))
    }

    /// Where one code stands for several causes, only the message tells them apart.
    pub(super) fn starts_with(&self, words: &[&str]) -> bool {
        matches!(self, Self::Refused { message, .. } if words.iter().any(|it| message.starts_with(it)))
    }

    /// Whether the same call may succeed later.
    pub(super) fn is_transient(&self) -> bool {
        // A 200 is one whose body held an error or was cut short.
        matches!(self, Self::Unanswered(_))
            || matches!(self.status(), Some(200 | 409 | 429 | 500 | 502..=504))
            || self.has_code(&PASSING)
    }

    /// Whether the credentials are good, and lack a permission.
    pub(super) fn is_denial(&self) -> bool {
        (self.status() == Some(403) || self.has_code(&["AccessDenied", "AuthorizationError"]))
            && !self.has_code(&BAD_CREDENTIALS)
    }

    /// `subject` is what the call was about, such as "the DynamoDB table orders".
    pub(crate) fn about(self, subject: &str) -> Error {
        let (action, status, code, message) = match &self {
            Self::Other(error) => return error.clone(),
            Self::Unanswered(cause) => {
                return Error::transient(format!(
                    "{subject} cannot be reached: {cause}. Check the network, and try again"
                ));
            }
            Self::Refused { action, status, code, message } => (action, status, code, message),
        };

        let said = format!("{status} {code} {message}").trim().to_owned();
        if self.is_transient() {
            return Error::transient(format!(
                "{action} on {subject} failed for now ({said}). Try again"
            ));
        }

        Error::blocked(if self.has_code(&BAD_CREDENTIALS) {
            format!("AWS does not accept the credentials ({status} {code}). Renew them")
        } else if self.is_denial() && message.contains("Lake Formation") {
            format!(
                "permission was denied for {subject} ({said}). Lake Formation governs it, so IAM \
                 does not suffice: give this role the grants in docs/deployment.md#lake-formation"
            )
        } else if self.is_denial() {
            format!(
                "permission was denied for {subject} ({said}). Allow {action} on it, and the use \
                 of its KMS key if it has one{}",
                header_advice(action)
            )
        } else if self.has_code(&["GlueEncryption"]) {
            format!(
                "{action} on {subject} was refused ({said}). Allow the use of the catalog's KMS \
                 key, which the stack takes in OtherKeyArns"
            )
        } else if code == "NoSuchBucket" {
            format!("the bucket of {subject} does not exist. Create it, or correct its name")
        } else if self.has_code(&ABSENT) {
            format!("{subject} does not exist. Create it, or correct its name or the region")
        } else if *status == 301 || code == "AuthorizationHeaderMalformed" {
            // Lambda sets AWS_REGION itself, and allows no other value.
            let remedy = match variable("AWS_LAMBDA_FUNCTION_NAME") {
                Some(_) => "Deploy the stack in that",
                None => "Set AWS_REGION to that",
            };
            format!("{subject} is in another region. {remedy}")
        } else {
            format!("{action} on {subject} was refused ({said})")
        })
    }
}
