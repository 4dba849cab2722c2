//! Reading EventBridge's patterns and SQS's policies. Only their common forms are understood, and
//! any other is taken to match, so that nothing sound is reported as broken.

use serde_json::Value;

/// A value that may be written alone or as a list.
fn each(value: &Value) -> &[Value] {
    match value {
        Value::Array(values) => values,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

/// Whether a field's conditions let `text` through. A field without any does.
fn lets_through(conditions: &Value, text: &str) -> bool {
    let holds = |condition: &Value| match (condition.as_str(), condition["prefix"].as_str()) {
        (Some(exact), _) => exact == text,
        (_, prefix) => prefix.is_none_or(|prefix| text.starts_with(prefix)),
    };
    conditions.is_null() || each(conditions).iter().any(holds)
}

/// Whether `pattern` matches the event of a new file under `prefix`, for some name of that file.
pub(super) fn selects(pattern: &Value, bucket: &str, prefix: &str) -> bool {
    lets_through(&pattern["source"], "aws.s3")
        && lets_through(&pattern["detail-type"], "Object Created")
        && selects_detail(&pattern["detail"], bucket, prefix)
}

fn selects_detail(detail: &Value, bucket: &str, prefix: &str) -> bool {
    let (keys, choices) = (&detail["object"]["key"], each(&detail["$or"]));
    let is_below = |key: &Value| {
        key.as_str().or(key["prefix"].as_str()).is_some_and(|key| key.starts_with(prefix))
    };
    lets_through(&detail["bucket"]["name"], bucket)
        && (lets_through(keys, prefix) || each(keys).iter().any(is_below))
        && (choices.is_empty() || choices.iter().any(|it| selects_detail(it, bucket, prefix)))
}

/// Whether `policy` lets `service` send to `queue` on behalf of the resource `arn`.
pub(super) fn admits(policy: &Value, queue: &str, service: &str, arn: &str) -> bool {
    let names = |values: &Value, wanted: &str| {
        each(values).iter().filter_map(Value::as_str).any(|value| {
            let (value, wanted) = (value.to_ascii_lowercase(), wanted.to_ascii_lowercase());
            value
                .split_once(['*', '?'])
                .map_or(value == wanted, |(start, _)| wanted.starts_with(start))
        })
    };
    each(&policy["Statement"]).iter().any(|statement| {
        let principal = &statement["Principal"];
        let operators = statement["Condition"].as_object().into_iter().flatten();
        let mut sources = operators
            .filter(|(operator, _)| !operator.contains("Not"))
            .filter_map(|(_, keys)| keys.get("aws:SourceArn"));
        statement["Effect"] == "Allow"
            && [principal, &principal["AWS"], &principal["Service"]]
                .iter()
                .any(|it| names(it, &format!("{service}.amazonaws.com")))
            && names(&statement["Action"], "sqs:SendMessage")
            && (statement["Resource"].is_null() || names(&statement["Resource"], queue))
            && sources.all(|source| names(source, arn))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pattern_selects_a_source_if_it_lets_any_of_its_files_through() {
        let of = |bucket, key| json!({"bucket": {"name": [bucket]}, "object": {"key": [key]}});
        for (detail, is_selected) in [
            (json!({}), true),
            (of("land", json!({"prefix": "in"})), true),
            (of("land", json!({"prefix": "in/2026/"})), true),
            (of("land", json!({"suffix": ".csv"})), true),
            (of("land", json!({"prefix": "out/"})), false),
            (of("lake", json!({"prefix": "in/"})), false),
            (json!({"$or": [of("lake", json!("in/a")), of("land", json!("in/a"))]}), true),
            (json!({"$or": [of("lake", json!("in/a")), of("land", json!("out/a"))]}), false),
        ] {
            assert_eq!(selects(&json!({"detail": detail}), "land", "in/"), is_selected, "{detail}");
        }
        assert!(!selects(&json!({"detail-type": ["Object Deleted"]}), "land", "in/"));
    }

    #[test]
    fn a_policy_admits_the_service_and_the_source_that_it_names() {
        for (principal, action, source, is_admitted) in [
            (json!({"Service": "s3.amazonaws.com"}), "sqs:SendMessage", "arn:aws:s3:::land", true),
            (json!({"AWS": "*"}), "SQS:*", "arn:aws:s3:*:*:land", true),
            (json!({"Service": "events.amazonaws.com"}), "sqs:*", "arn:aws:s3:::land", false),
            (json!("*"), "sqs:ReceiveMessage", "arn:aws:s3:::land", false),
            (json!("*"), "sqs:SendMessage", "arn:aws:s3:::lake", false),
        ] {
            let statement = json!({
                "Effect": "Allow",
                "Principal": principal,
                "Action": action,
                "Resource": "work",
                "Condition": {"ArnLike": {"aws:SourceArn": source}},
            });
            let policy = json!({"Statement": statement});
            assert_eq!(admits(&policy, "work", "s3", "arn:aws:s3:::land"), is_admitted, "{policy}");
            assert!(!admits(&policy, "other", "s3", "arn:aws:s3:::land"));
        }
    }
}
