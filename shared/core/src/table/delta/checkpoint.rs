//! A snapshot as one Parquet file.

use std::sync::Arc;

use arrow::{
    datatypes::{Field, Schema},
    json::ReaderBuilder,
};
use bytes::Bytes;
use lakemark_formats::{Encodings, ParquetFile, ParquetWriter, RowGroup, Type, render};

use super::action::Action;
use crate::{
    Error, Result,
    model::{DataFile, checksum},
    table::Snapshot,
};

/// The footer's key for the checksum.
const CHECKSUM_KEY: &str = "lakemark.checksum";
const ROWS_PER_GROUP: usize = 8192;
/// The kinds of action that a checkpoint keeps, each with its type.
const COLUMNS: [(&str, &str); 5] = [
    ("txn", "struct<appId:string,version:long,lastUpdated:long>"),
    (
        "add",
        "struct<path:string,partitionValues:map<string,string>,size:long,\
         modificationTime:long,dataChange:boolean,stats:string,tags:map<string,string>>",
    ),
    (
        "remove",
        "struct<path:string,deletionTimestamp:long,dataChange:boolean,\
         extendedFileMetadata:boolean,partitionValues:map<string,string>,size:long>",
    ),
    (
        "metaData",
        "struct<id:string,name:string,description:string,\
         format:struct<provider:string,options:map<string,string>>,schemaString:string,\
         partitionColumns:array<string>,configuration:map<string,string>,createdTime:long>",
    ),
    (
        "protocol",
        "struct<minReaderVersion:integer,minWriterVersion:integer,\
         readerFeatures:array<string>,writerFeatures:array<string>>",
    ),
];

/// The file, and the number of its actions.
pub(super) fn write(snapshot: &Snapshot) -> Result<(Bytes, usize)> {
    let field = |(name, ty): &(&str, &str)| {
        Some(Field::new(*name, ty.parse::<Type>().ok()?.to_arrow()?, true))
    };
    let fields: Option<Vec<_>> = COLUMNS.iter().map(field).collect();
    let schema = Arc::new(Schema::new(
        fields.ok_or_else(|| Error::bug("the checkpoint's schema is unsound"))?,
    ));

    let blank = Action::default;
    let fixed = [
        Action { protocol: Some(snapshot.delta.protocol.clone()), ..blank() },
        Action { meta_data: Some(snapshot.delta.metadata.clone()), ..blank() },
    ];
    let txns = snapshot.delta.txns.values().map(|txn| Action { txn: Some(txn.clone()), ..blank() });
    let adds = snapshot.files().map(|file| Action {
        add: Some(DataFile { data_change: false, ..file.clone() }),
        ..blank()
    });
    let removes = snapshot
        .delta
        .tombstones
        .values()
        .map(|remove| Action { remove: Some(remove.clone()), ..blank() });
    let mut actions = fixed.into_iter().chain(txns).chain(adds).chain(removes);

    let mut decoder = ReaderBuilder::new(schema.clone()).build_decoder()?;
    let mut writer = ParquetWriter::new(schema.clone())?;
    let mut bytes = Vec::new();
    let mut count = 0;
    loop {
        decoder.serialize(&actions.by_ref().take(ROWS_PER_GROUP).collect::<Vec<_>>())?;
        let Some(batch) = decoder.flush()? else { break };
        count += batch.num_rows();
        bytes.extend_from_slice(&writer.append(RowGroup::encode(
            &schema,
            &[batch],
            Encodings::Plain,
        )?)?);
    }
    writer.set_footer_value(CHECKSUM_KEY, checksum::BLANK);
    bytes.extend_from_slice(&writer.finish()?.0);
    let offset = last_offset_of(checksum::BLANK, &bytes)
        .ok_or_else(|| Error::bug("the checkpoint has no place for its checksum"))?;
    checksum::fill(&mut bytes, offset);
    Ok((bytes.into(), count))
}

fn last_offset_of(text: &str, bytes: &[u8]) -> Option<usize> {
    bytes.windows(text.len().max(1)).rposition(|window| window == text.as_bytes())
}

/// Applies the actions in the `parts` of the checkpoint at `version` to the blank `snapshot`, or
/// fails with the sign of damage. `size` is their number, if `_last_checkpoint` gives it.
pub(super) fn read(
    mut snapshot: Snapshot,
    version: u64,
    parts: Vec<Bytes>,
    mut size: Option<u64>,
) -> Result<Snapshot, String> {
    let columns = COLUMNS.map(|(name, _)| name.to_owned());
    let mut count = 0;
    for bytes in parts {
        let mut file = ParquetFile::open(Arc::new(bytes.clone()), Some(&columns))
            .map_err(|bad| bad.cause().to_owned())?;
        if let Some(stated) = file.footer_value(CHECKSUM_KEY) {
            if !last_offset_of(stated, &bytes).is_some_and(|at| checksum::matches(&bytes, at)) {
                return Err(checksum::MISMATCH.into());
            }
            // The file is sound, so a size that differs would be the damage of `_last_checkpoint`.
            size = None;
        }
        count += apply_rows(&mut file, version, &mut snapshot)?;
    }

    if let Some(size) = size.filter(|size| *size != count) {
        return Err(format!("it has {count} actions, and _last_checkpoint says {size}"));
    }
    if snapshot.delta.protocol.min_reader_version == 0 || snapshot.delta.metadata.id.is_empty() {
        return Err("it lacks the table's protocol or metadata".into());
    }
    snapshot.delta.checkpoint = Some(version);
    Ok(snapshot)
}

/// Returns the number of rows.
fn apply_rows(
    file: &mut ParquetFile,
    version: u64,
    snapshot: &mut Snapshot,
) -> Result<u64, String> {
    let mut count = 0;
    let mut text = String::new();
    while let Some(batch) = file.next_batch().map_err(|bad| bad.cause().to_owned())? {
        for row in 0..batch.num_rows() {
            text.clear();
            render::record(&batch, row, &mut text);
            let action: Action = serde_json::from_str(&text).map_err(|cause| cause.to_string())?;
            if action.lacks_path() {
                return Err("it names a file without a path".into());
            }
            snapshot.apply(version, [action]);
            count += 1;
        }
    }
    Ok(count)
}
