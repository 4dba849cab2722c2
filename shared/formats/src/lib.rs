//! Bytes to Arrow, schemas, and Arrow to Parquet. This crate knows no storage and starts no
//! threads.
//!
//! A [`Reader`] cuts a file into [`Chunk`]s. Observing chunks gives a [`Shape`], which extends a
//! [`Schema`]; decoding them under that schema gives record batches. [`RowGroup`] and
//! [`ParquetWriter`] turn those into a file.
//!
//! It serves Lakemark's own crates, and is no stable interface.

mod archive;
mod calendar;
mod chunk;
mod compression;
mod csv;
mod decode;
mod detect;
mod error;
mod folder;
mod glob;
mod guard;
mod input;
mod json;
mod leaves;
mod limits;
mod log;
mod options;
mod pack;
mod paths;
mod reader;
mod renaming;
pub mod render;
mod retype;
mod schema;
mod text;
mod typed;
mod value;
mod widen;
mod workbook;
mod write;
mod xml;

pub use chrono_tz::Tz;
pub use chunk::Chunk;
pub use compression::{Compression, without_gzip};
pub use csv::{Delimiter, Dialect};
pub use decode::{
    Decoded, MISSING, SURPLUS,
    findings::{BadRecord, Findings},
};
pub use encoding_rs::Encoding;
pub use error::BadContent;
pub use folder::{FOLDER_DAYS, FolderCheck, NULL_FOLDER, can_name_partition, escape_folder_name};
pub use glob::Glob;
pub use input::Input;
pub use leaves::map_leaves;
pub use options::{BadRecords, CsvOptions, Declared, Format, NewColumns, ReadOptions, ValueFormat};
pub use pack::{Packing, pack, unpack};
pub use parquet::errors::ParquetError;
pub use paths::is_at_or_below;
pub use reader::{Description, Position, Reader, SourceFile};
pub use renaming::under_current_names;
pub use retype::{Moved, add_rescued, join_rescued, retype, retype_within};
pub use schema::{
    BATCH, Field, INGESTED_AT, OWN_COLUMNS, RESCUED, SOURCE_FILE, Schema,
    alter::{Alteration, Altered, ColumnChange},
    names::{folded, same_name},
    path::FieldPath,
    shape::Shape,
    stored_fields,
    types::Type,
};
pub use typed::{FieldNames, Footer, Overlay, ParquetFile, in_table_types, read_avro};
pub use widen::{Needs, Widening, widen};
pub use write::{
    Encodings, ParquetWriter, RowGroup,
    conform::conform,
    exact::{Misfit, conform_exactly},
    metrics::Metrics,
    stats::Stats,
};
