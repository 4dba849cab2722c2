//! The Glue Data Catalog, written so that Athena can query a table at once.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use lakemark_core::{
    Error, Field, Result, Type,
    config::TableFormat,
    ports::{CatalogTable, Creation, NextMetadata, Partition, Pointer, Race},
};
use serde_json::{Value, json};

use super::{Aws, Service, fault::Fault};

/// Holds the table's id, and so marks the entry as one that Lakemark may change.
const OWNER_PARAMETER: &str = "lakemark.table_id";
/// Points to an Iceberg table's current metadata file.
const METADATA_PARAMETER: &str = "metadata_location";
const PARTITIONS_PER_CALL: usize = 100;
const DELETES_PER_CALL: usize = 25;
const HIVE_PARQUET: &str = "org.apache.hadoop.hive.ql.io.parquet";
/// Glue refuses the whole entry if one column has more.
const NAME_BYTES: usize = 255;
const TYPE_BYTES: usize = 131_072;

pub(crate) struct Glue(pub(crate) Arc<Aws>);

/// `None` if a Hive type cannot spell the name: one such member would make the table unreadable.
fn member(field: &Field, format: TableFormat) -> Option<String> {
    let name = field.name.to_lowercase();
    let is_plain = match format {
        // Spark parses fewer names than Athena does, and both take the real schema from the log.
        TableFormat::Delta | TableFormat::Iceberg => {
            name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && !name.starts_with(|c: char| c.is_ascii_digit())
        }
        TableFormat::Parquet => name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '.'),
    };
    Some(format!("{name}:{}", hive_type(&field.ty, format)?)).filter(|_| is_plain)
}

/// `None` for what data files do not store yet, and for a struct that is left with no members.
fn hive_type(ty: &Type, format: TableFormat) -> Option<String> {
    ty.to_arrow()?;
    let inner = |ty| hive_type(ty, format);
    Some(match ty {
        Type::Byte => "tinyint".to_owned(),
        Type::Short => "smallint".to_owned(),
        Type::Integer => "int".to_owned(),
        Type::Long => "bigint".to_owned(),
        Type::Struct(fields) => {
            let members = fields.iter().filter_map(|field| member(field, format));
            format!("struct<{}>", members.reduce(|all, one| all + "," + &one)?)
        }
        Type::List(element) => format!("array<{}>", inner(element)?),
        Type::Map(key, value) => format!("map<{},{}>", inner(key)?, inner(value)?),
        same => same.to_string(),
    })
}

/// The name and the type, unless Glue would refuse them.
fn column(field: &Field, format: TableFormat) -> Option<(String, String)> {
    let (name, ty) = (field.name.to_lowercase(), hive_type(&field.ty, format)?);
    (name.len() <= NAME_BYTES && ty.len() <= TYPE_BYTES).then_some((name, ty))
}

/// Keeps what people have added to the `existing` columns, such as comments.
fn columns<'a>(
    fields: impl Iterator<Item = &'a Field>,
    format: TableFormat,
    existing: &Value,
) -> Vec<Value> {
    let existing = existing.as_array().into_iter().flatten();
    let by_name: HashMap<_, _> = existing.map(|column| (column["Name"].as_str(), column)).collect();
    let describe = |(name, ty): (String, String)| {
        let mut column = by_name.get(&Some(name.as_str())).map_or(json!({}), |&kept| kept.clone());
        column["Name"] = name.into();
        column["Type"] = ty.into();
        column
    };
    fields.filter_map(|field| column(field, format)).map(describe).collect()
}

/// The storage descriptor of the table or of one partition. Spark's metastore client demands the
/// three class names even of a Delta table.
fn storage(table: &CatalogTable, location: &str, existing: &Value) -> Value {
    let is_delta = table.format == TableFormat::Delta;
    let stored =
        table.columns.iter().filter(|field| is_delta || !table.partition_by.contains(&field.name));
    let mut storage = json!({
        "Columns": columns(stored, table.format, &existing["Columns"]),
        "Location": location,
        "InputFormat": format!("{HIVE_PARQUET}.MapredParquetInputFormat"),
        "OutputFormat": format!("{HIVE_PARQUET}.MapredParquetOutputFormat"),
        "SerdeInfo": {"SerializationLibrary": format!("{HIVE_PARQUET}.serde.ParquetHiveSerDe")},
    });
    if is_delta {
        storage["SerdeInfo"]["Parameters"] = json!({"path": location});
    }
    storage
}

/// Readers of a plain Parquet table see only the columns that the catalog has.
fn warn_of_omissions(table: &CatalogTable) {
    let is_left_out = |field: &&Field| column(field, table.format).is_none();
    let mut left_out = table.columns.iter().filter(is_left_out);
    if let Some(field) = left_out.next().filter(|_| table.format == TableFormat::Parquet) {
        tracing::warn!(
            "{} lacks {} column(s) whose name or type Glue cannot hold, such as {:?}. Shorten a name \
             with `rename`, or declare the column as a string or a map",
            subject(table),
            left_out.count() + 1,
            field.name
        );
    }
}

/// A Delta table has none here, since readers take its partitions from its log.
fn partition_keys(table: &CatalogTable, existing: &Value) -> Vec<Value> {
    if table.format == TableFormat::Delta {
        return Vec::new();
    }
    let field = |name: &String| table.columns.iter().find(|field| field.name == *name);
    columns(table.partition_by.iter().filter_map(field), table.format, existing)
}

/// Keeps the description and the parameters that others have added to `existing`.
fn definition(table: &CatalogTable, existing: &Value) -> Value {
    let format = match table.format {
        TableFormat::Delta => ("spark.sql.sources.provider", "delta"),
        TableFormat::Parquet => ("classification", "parquet"),
        TableFormat::Iceberg => ("table_type", "ICEBERG"),
    };
    let mut parameters = existing["Parameters"].as_object().cloned().unwrap_or_default();
    parameters.extend(
        [("EXTERNAL", "TRUE"), (OWNER_PARAMETER, &table.table_id), format]
            .map(|(name, value)| (name.to_owned(), value.into())),
    );

    json!({
        "Name": table.name,
        "Description": existing["Description"].as_str().unwrap_or("Loaded by Lakemark"),
        "TableType": "EXTERNAL_TABLE",
        "Parameters": parameters,
        "PartitionKeys": partition_keys(table, &existing["PartitionKeys"]),
        "StorageDescriptor": storage(table, &table.location, &existing["StorageDescriptor"]),
    })
}

/// How messages name the table.
fn subject(table: &CatalogTable) -> String {
    format!("the Glue table {}.{}", table.database, table.name)
}

impl Glue {
    async fn call(&self, action: &str, input: Value) -> Result<Value, Fault> {
        self.0.call(Service::GLUE, action, input).await
    }

    async fn find(&self, table: &CatalogTable) -> Result<Value, Fault> {
        let input = json!({"DatabaseName": table.database, "Name": table.name});
        Ok(self.call("GetTable", input).await?["Table"].clone())
    }

    /// The entry that the catalog has, or `None` if this call created it.
    async fn find_or_create(&self, table: &CatalogTable) -> Result<Option<Value>> {
        let failed = |fault: Fault| fault.about(&subject(table));
        match self.find(table).await {
            Err(fault) if fault.has_code(&["EntityNotFound"]) => {}
            found => return found.map(Some).map_err(failed),
        }

        let input =
            json!({"DatabaseName": table.database, "TableInput": definition(table, &Value::Null)});
        match self.call("CreateTable", input).await {
            Ok(_) => Ok(None),
            Err(fault) if fault.has_code(&["AlreadyExists"]) => {
                self.find(table).await.map(Some).map_err(failed)
            }
            Err(fault) => Err(fault.about(&format!("the Glue database {}", table.database))),
        }
    }

    /// Brings the columns, the location and the formats of `existing` up to date, if it is this
    /// table's entry.
    async fn update(&self, table: &CatalogTable, existing: &Value) -> Result<()> {
        let subject = subject(table);
        if existing["Parameters"][OWNER_PARAMETER] != *table.table_id {
            return Err(Error::blocked(format!(
                "{subject} exists, and this job did not create it, so it is left as it is. Set \
                 `glue_table` to another name, or delete that entry"
            )));
        }

        let wanted = definition(table, existing);
        let keys = |entry: &Value| {
            let keys = entry["PartitionKeys"].as_array().into_iter().flatten();
            keys.map(|key| key["Name"].clone()).collect::<Vec<_>>()
        };
        let has_same_keys = keys(&wanted) == keys(existing);
        // Glue takes other keys only for a table that has no partitions.
        if !has_same_keys || table.drops_other_partitions {
            self.drop_partitions(table, if has_same_keys { &table.partitions } else { &[] })
                .await?;
        }
        let parts = [
            "Columns",
            "Location",
            "InputFormat",
            "OutputFormat",
            "SerdeInfo/SerializationLibrary",
        ];
        let is_current = parts.iter().all(|part| {
            let pointer = format!("/StorageDescriptor/{part}");
            wanted.pointer(&pointer) == existing.pointer(&pointer)
        });
        if is_current && has_same_keys {
            return Ok(());
        }

        let mut input =
            json!({"DatabaseName": table.database, "TableInput": wanted, "SkipArchive": true});
        // Makes the update conditional on the entry as it was read.
        if let Some(version) = existing.get("VersionId") {
            input["VersionId"] = version.clone();
        }
        self.call("UpdateTable", input).await.map(drop).map_err(|fault| fault.about(&subject))
    }

    /// Drops all but the `kept`.
    async fn drop_partitions(&self, table: &CatalogTable, kept: &[Partition]) -> Result<()> {
        let kept: HashSet<_> = kept.iter().map(|partition| json!(partition.values)).collect();
        let mut input = json!({"DatabaseName": table.database, "TableName": table.name, "ExcludeColumnSchema": true});
        let mut dropped = Vec::new();
        loop {
            let page = self
                .call("GetPartitions", input.clone())
                .await
                .map_err(|fault| fault.about(&subject(table)))?;
            let values =
                page["Partitions"].as_array().into_iter().flatten().map(|it| &it["Values"]);
            dropped.extend(values.filter(|it| !kept.contains(it)).map(|it| json!({"Values": it})));
            let Some(token) = page["NextToken"].as_str() else { break };
            input["NextToken"] = token.into();
        }
        for some in dropped.chunks(DELETES_PER_CALL) {
            self.call_in_batch(table, "BatchDeletePartition", "PartitionsToDelete", some.to_vec())
                .await?;
        }
        Ok(())
    }

    /// Creates those that are missing, and updates the rest.
    async fn put_partitions(&self, table: &CatalogTable, partitions: &[Partition]) -> Result<()> {
        let inputs = partitions.iter().map(|Partition { values, location }| {
            json!({"Values": values, "StorageDescriptor": storage(table, location, &Value::Null)})
        });
        let create = inputs.clone().collect();
        let existing =
            self.call_in_batch(table, "BatchCreatePartition", "PartitionInputList", create).await?;

        let entry =
            |input: Value| json!({"PartitionValueList": input["Values"], "PartitionInput": input});
        let update: Vec<_> =
            inputs.filter(|input| existing.contains(&input["Values"])).map(entry).collect();
        if !update.is_empty() {
            self.call_in_batch(table, "BatchUpdatePartition", "Entries", update).await?;
        }
        Ok(())
    }

    /// Makes a call that reports each entry's failure inside a success. A partition that exists
    /// already is no failure, and its values are returned.
    async fn call_in_batch(
        &self,
        table: &CatalogTable,
        action: &str,
        list: &str,
        entries: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let subject = subject(table);
        let input = json!({"DatabaseName": table.database, "TableName": table.name, list: entries});
        let answer = self.call(action, input).await.map_err(|fault| fault.about(&subject))?;

        let mut existing = Vec::new();
        for failure in answer["Errors"].as_array().into_iter().flatten() {
            let detail = &failure["ErrorDetail"];
            if detail["ErrorCode"] != "AlreadyExistsException" {
                return Err(Error::transient(format!(
                    "{subject} did not change a partition: {}",
                    detail["ErrorMessage"]
                )));
            }
            existing.push(failure["PartitionValues"].clone());
        }
        Ok(existing)
    }
}

impl Glue {
    pub(super) async fn register(&self, table: &CatalogTable) -> Result<Creation> {
        warn_of_omissions(table);
        let existing = self.find_or_create(table).await?;
        if let Some(existing) = &existing {
            self.update(table, existing).await?;
        }
        for partitions in table.partitions.chunks(PARTITIONS_PER_CALL) {
            self.put_partitions(table, partitions).await?;
        }
        Ok(if existing.is_none() { Creation::Created } else { Creation::Existed })
    }

    /// Its token is the whole entry, since an update replaces that.
    pub(super) async fn pointer(&self, database: &str, name: &str) -> Result<Option<Pointer>> {
        let subject = format!("the Glue table {database}.{name}");
        let entry =
            match self.call("GetTable", json!({"DatabaseName": database, "Name": name})).await {
                Err(fault) if fault.starts_with(&["Database "]) => {
                    return Err(fault.about(&format!("the Glue database {database}")));
                }
                Err(fault) if fault.has_code(&["EntityNotFound"]) => return Ok(None),
                answer => answer.map_err(|fault| fault.about(&subject))?["Table"].take(),
            };
        let Some(metadata) = entry["Parameters"][METADATA_PARAMETER].as_str() else {
            return Err(Error::blocked(format!(
                "{subject} is no Iceberg table. Name another, or delete that entry"
            )));
        };
        Ok(Some(Pointer { metadata: Some(metadata.to_owned()), token: entry.to_string() }))
    }

    pub(super) async fn swap(
        &self,
        database: &str,
        name: &str,
        from: Option<&Pointer>,
        to: &NextMetadata,
    ) -> Result<Race> {
        let existing: Value =
            serde_json::from_str(from.map_or("null", |from| &from.token)).map_err(Error::bug)?;
        let mut parameters = existing["Parameters"].as_object().cloned().unwrap_or_default();
        parameters.insert("table_type".to_owned(), "ICEBERG".into());
        if let Some(previous) =
            parameters.insert(METADATA_PARAMETER.to_owned(), to.file.clone().into())
        {
            parameters.insert(format!("previous_{METADATA_PARAMETER}"), previous);
        }
        // Engines take the schema from the metadata. These columns are for people, and for grants.
        let columns = columns(
            to.columns.iter(),
            TableFormat::Iceberg,
            &existing["StorageDescriptor"]["Columns"],
        );
        let table = json!({
            "Name": name,
            "Description": existing["Description"].as_str().unwrap_or("Loaded by Lakemark"),
            "TableType": "EXTERNAL_TABLE",
            "Parameters": parameters,
            "StorageDescriptor": {"Columns": columns, "Location": to.table},
        });

        let mut input = json!({"DatabaseName": database, "TableInput": table});
        let (action, subject) = match from {
            Some(_) => {
                (input["VersionId"], input["SkipArchive"]) =
                    (existing["VersionId"].clone(), true.into());
                ("UpdateTable", format!("the Glue table {database}.{name}"))
            }
            None => ("CreateTable", format!("the Glue database {database}")),
        };
        match self.call(action, input).await {
            Ok(_) => Ok(Race::Won),
            Err(fault) if fault.has_code(&["ConcurrentModification", "AlreadyExists"]) => {
                Ok(Race::Lost)
            }
            Err(fault) => Err(fault.about(&subject)),
        }
    }
}
