//! AWS's partitions, each of which has its own ARNs and its own domain.

pub(crate) struct Partition {
    pub(crate) name: &'static str,
    pub(super) domain: &'static str,
}

/// What the names of their regions start with, their own names, and their domains.
const OTHERS: [(&str, &str, &str); 7] = [
    ("cn-", "aws-cn", "amazonaws.com.cn"),
    ("eusc-", "aws-eusc", "amazonaws.eu"),
    ("eu-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
    ("us-gov-", "aws-us-gov", "amazonaws.com"),
    ("us-iso-", "aws-iso", "c2s.ic.gov"),
    ("us-isob-", "aws-iso-b", "sc2s.sgov.gov"),
    ("us-isof-", "aws-iso-f", "csp.hci.ic.gov"),
];

pub(crate) fn partition_of(region: &str) -> Partition {
    let other = OTHERS.into_iter().find(|(start, ..)| region.starts_with(start));
    let (_, name, domain) = other.unwrap_or(("", "aws", "amazonaws.com"));
    Partition { name, domain }
}
