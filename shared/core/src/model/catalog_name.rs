//! The name of an Iceberg table in a catalog, which stands where other tables have a folder.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CatalogName {
    /// `glue:DATABASE.TABLE`
    Glue { database: String, name: String },
    /// `BUCKET/NAMESPACE/TABLE`, where the bucket is an ARN.
    S3Tables { bucket: String, namespace: String, name: String },
}

impl CatalogName {
    /// Whether `written` is meant to be in a table bucket, even if it is misspelt.
    pub fn is_of_table_bucket(written: &str) -> bool {
        written.starts_with("arn:") && written.split(':').nth(2) == Some("s3tables")
    }

    /// The table that `location` is in, and the path below that.
    pub fn split(location: &str) -> Option<(Self, &str)> {
        if let Some(rest) = location.strip_prefix("glue:") {
            let (table, path) = rest.split_once('/')?;
            let (database, name) = table.split_once('.')?;
            return Some((Self::Glue { database: database.into(), name: name.into() }, path));
        }
        let steps = Some(location).filter(|it| Self::is_of_table_bucket(it))?.splitn(5, '/');
        let [start, bucket, namespace, name, path] = steps.collect::<Vec<_>>()[..] else {
            return None;
        };
        let (bucket, namespace, name) =
            (format!("{start}/{bucket}"), namespace.into(), name.into());
        start.ends_with(":bucket").then_some((Self::S3Tables { bucket, namespace, name }, path))
    }
}

/// As messages name it.
impl fmt::Display for CatalogName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Glue { database, name } => write!(f, "the Glue table {database}.{name}"),
            Self::S3Tables { bucket, namespace, name } => {
                write!(f, "the table {namespace}.{name} of {bucket}")
            }
        }
    }
}
