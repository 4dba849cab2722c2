//! One data file on its way to the store.

use arrow::datatypes::SchemaRef;
use lakemark_formats::{ParquetWriter, RowGroup};

use crate::{
    Error, Result,
    commit::OpenBatch,
    model::{DataFile, Time, error::warn_on_error},
    ports::Upload,
    table::{Home, metrics_tag, partition},
};

const MAX_FOOTER_BYTES: u64 = 48 << 20;

/// A Parquet file whose row groups are uploaded as they come.
pub(super) struct OpenFile {
    writer: ParquetWriter,
    upload: Box<dyn Upload>,
    add: DataFile,
    /// The memory that the descriptions of its row groups take.
    footer_bytes: u64,
}

impl OpenFile {
    /// Begins a file in the partition where `columns` have these `values`.
    pub(super) async fn start(
        batch: &OpenBatch<'_>,
        root: &str,
        columns: &[String],
        values: &[Option<String>],
        schema: SchemaRef,
    ) -> Result<Self> {
        let home = batch.home_of(columns, values).await?;
        Self::begin(batch, root, home, ParquetWriter::new(schema)?).await
    }

    /// As [`Self::start`], with ids for the fields. Readers find its partition in a manifest, so
    /// its path is plain.
    pub(super) async fn start_for_iceberg(
        batch: &OpenBatch<'_>,
        root: &str,
        columns: &[String],
        values: &[Option<String>],
        schema: SchemaRef,
    ) -> Result<Self> {
        let (labelled, tag) = batch.field_ids().await?.borrow_mut().label(schema.fields())?;
        let home = Home { folder: "data/".to_owned(), values: partition::values(columns, values) };
        let mut file =
            Self::begin(batch, root, home, ParquetWriter::with_ids(schema, &labelled)?).await?;
        file.add.set_tag(tag);
        Ok(file)
    }

    async fn begin(
        batch: &OpenBatch<'_>,
        root: &str,
        home: Home,
        writer: ParquetWriter,
    ) -> Result<Self> {
        let location = batch.new_file(&format!("{root}{}", home.folder), "zstd.parquet");
        let add = DataFile {
            path: DataFile::escape(&location[root.len()..]),
            partition_values: home.values,
            data_change: true,
            ..DataFile::default()
        };
        let upload = batch.committer.io.store.upload(&location).await?;
        Ok(Self { writer, upload, add, footer_bytes: 0 })
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        self.writer.schema()
    }

    pub(super) fn size(&self) -> u64 {
        self.writer.size()
    }

    /// Thousands of nearly empty columns fill the footer long before the file has its target size.
    pub(super) fn has_full_footer(&self) -> bool {
        self.footer_bytes >= MAX_FOOTER_BYTES
    }

    pub(super) async fn append(&mut self, group: RowGroup) -> Result<()> {
        self.footer_bytes += group.footer_bytes();
        let bytes = self.writer.append(group)?;
        self.add.size += bytes.len() as u64;
        self.upload.write(bytes).await
    }

    /// Writes the footer and completes the upload.
    pub(super) async fn finish(self, now: Time) -> Result<DataFile> {
        let Self { writer, mut upload, mut add, .. } = self;
        let ending = async {
            let (footer, stats) = writer.finish()?;
            let size = add.size + footer.len() as u64;
            if !stats.by_id.is_empty() {
                add.set_tag(metrics_tag(&stats.by_id)?);
            }
            let stats = serde_json::to_string(&stats).map_err(Error::bug)?;
            upload.write(footer).await?;
            Ok(DataFile {
                size,
                modification_time: now.timestamp_millis(),
                stats: Some(stats),
                ..add
            })
        };
        match ending.await {
            Ok(add) => upload.finish().await.map(|()| add),
            Err(error) => {
                warn_on_error("abort an upload", upload.abort().await);
                Err(error)
            }
        }
    }

    pub(super) async fn abort(self) -> Result<()> {
        self.upload.abort().await
    }
}
