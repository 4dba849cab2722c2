//! Erasing from the quarantine. Its files are rewritten where they are, since a rewind may bring
//! back one that a replay has taken out.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::BooleanArray, compute::filter_record_batch};
use bytes::Bytes;
use lakemark_formats::{
    Encodings, ParquetFile, ParquetWriter, RowGroup, Schema, under_current_names,
};
use serde_json::Value;

use crate::{
    Error, Result,
    ledger::{Head, Quarantine},
    maintenance::{Maintenance, cleanup::maker},
    model::error::optional,
    ports::list_all,
    shape::{Erasures, Shaper},
    table::TableReader,
};

impl Maintenance {
    /// Returns the rows that go, by source file. A `shaper` finds those too that only the
    /// job's query gives an erased value.
    pub(super) async fn erase_from_quarantine(
        &self,
        head: &Head,
        erasures: &Erasures,
        shaper: Option<&Shaper>,
        dry_run: bool,
    ) -> Result<BTreeMap<String, u64>> {
        let (store, mut counts) = (self.io.store.as_ref(), BTreeMap::new());
        let files = list_all(store, &self.settings.work_file("quarantine/"), None).await?;
        if files.is_empty() {
            return Ok(counts);
        }
        let table = Arc::new(self.committer.current_schema().await?.schema);
        let source = self.committer.source_schema(&table).await?;
        // Such a job may not know the values, but the rows that had them have been replaced.
        let live = match self.settings.corrects_itself() {
            true => Some(self.manifests.quarantine(head).await?),
            false => None,
        };
        for location in files.into_iter().map(|file| file.location) {
            let Some(bytes) = optional(store.read(&location, None, None).await)? else { continue };
            let scrubbed = match location.rsplit('.').next() {
                Some("jsonl") => without_records(&bytes, erasures, &mut counts),
                Some("parquet") => {
                    let is_settled = self.was_published_by(&location, head).await?;
                    without_rows(
                        bytes,
                        &source,
                        (erasures, shaper),
                        live.as_ref().filter(|_| is_settled),
                        &mut counts,
                    )
                }
                _ => continue,
            };
            if let Some(bytes) =
                scrubbed.map_err(|error| error.about(&location))?.filter(|_| !dry_run)
            {
                store.put(&location, bytes).await?;
            }
        }
        Ok(counts)
    }

    /// Whether the batch that wrote the file at `location` was published at `head` or before.
    async fn was_published_by(&self, location: &str, head: &Head) -> Result<bool> {
        let ids = Vec::from_iter(maker(location).map(|(id, _)| id));
        let mut batches = self.ledger.find_batches(&ids).await?.into_values();
        Ok(batches.any(|it| it.value.state.was_published() && it.value.sequence <= head.sequence))
    }
}

/// A file of records that could not be parsed. Each keeps its file and its line. `None` if it stays
/// as it is.
fn without_records(
    bytes: &[u8],
    erasures: &Erasures,
    counts: &mut BTreeMap<String, u64>,
) -> Result<Option<Bytes>> {
    let (mut text, mut is_changed) = (String::new(), false);
    for record in serde_json::Deserializer::from_slice(bytes).into_iter::<Value>() {
        let mut record = record.map_err(|cause| Error::blocked(format!("{cause}. Delete it")))?;
        let before = record.clone();
        for name in ["text", "cause"] {
            if let Some(Value::String(text)) = record.get_mut(name) {
                erasures.redact(text)?;
            }
        }
        if record != before {
            is_changed = true;
            *counts.entry(record["file"].as_str().unwrap_or_default().to_owned()).or_default() += 1;
        }
        text += &format!("{record}\n");
    }
    Ok(is_changed.then(|| text.into()))
}

/// A file of rows, without those that are erased, or that `live` no longer has. `None` if it stays
/// as it is.
fn without_rows(
    bytes: Bytes,
    source: &Arc<Schema>,
    (erasures, shaper): (&Erasures, Option<&Shaper>),
    live: Option<&Quarantine>,
    counts: &mut BTreeMap<String, u64>,
) -> Result<Option<Bytes>> {
    let mut file = ParquetFile::open(Arc::new(bytes), None)?;
    let (mut kept, mut is_changed) = (Vec::new(), false);
    while let Some(rows) = file.next_batch()? {
        let current = under_current_names(&rows, source)?;
        let erased = erasures.find(&current, source)?;
        let by_result =
            shaper.map(|it| it.erased_by_result(&current, source)).transpose()?.unwrap_or_default();
        let stays = |(row, (batch, key)): (usize, (&str, &str))| {
            let is_erased = erased.as_ref().is_some_and(|erased| erased.value(row))
                || by_result.contains(&(row as u32));
            if is_erased {
                *counts.entry(key.to_owned()).or_default() += 1;
            }
            !is_erased && live.is_none_or(|live| live.is_live(batch, key))
        };
        let stays: BooleanArray = TableReader::origins(&rows)?.enumerate().map(stays).collect();
        is_changed |= stays.false_count() > 0;
        kept.push(filter_record_batch(&rows, &stays)?);
    }
    let Some(schema) = kept.first().map(|rows| rows.schema()).filter(|_| is_changed) else {
        return Ok(None);
    };
    kept.retain(|rows| rows.num_rows() > 0);
    let mut writer = ParquetWriter::new(schema.clone())?;
    let body = match kept.is_empty() {
        true => Bytes::new(),
        false => writer.append(RowGroup::encode(&schema, &kept, Encodings::Plain)?)?,
    };
    Ok(Some([body, writer.finish()?.0].concat().into()))
}
