//! How a file would be read.

use std::sync::Arc;

use futures::TryStreamExt;
use lakemark_formats::{Description, RESCUED, Reader, Schema, Shape, SourceFile};
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Inspector, show::add_rows};
use crate::{
    Error, Result,
    config::Settings,
    ingest::Output,
    ledger::Manifest,
    model::{Column, Outgrown, columns, digest::ContentHash},
    ports::{
        Object,
        fetch::{Fetched, Pinned},
        list_pages,
    },
    shape::Shaper,
};

/// What a run would make of one file.
#[derive(Debug, Serialize)]
pub struct Preview {
    pub file: String,
    #[serde(flatten)]
    pub description: Description,
    pub columns: Vec<Column>,
    /// Of the whole file.
    pub count: u64,
    pub rows: Vec<Box<RawValue>>,
    pub warnings: Vec<String>,
    /// Why a run would hold the file, although it can be read.
    pub held: Option<String>,
}

/// How much of a file is read, and how much shown.
#[derive(Clone, Copy)]
struct Extent {
    chunks: usize,
    rows: usize,
}

impl Extent {
    fn whole(rows: usize) -> Self {
        Self { chunks: usize::MAX, rows }
    }
}

impl Inspector {
    /// Some of the files that the job would load.
    pub(crate) async fn sample_files(&self, most: usize) -> Result<Vec<Object>> {
        let source = self.settings.file_source()?;
        let mut pages = std::pin::pin!(list_pages(self.io.store.as_ref(), &source.root, None));
        let mut found = Vec::new();
        while found.len() < most
            && let Some(page) = pages.try_next().await?
        {
            found.extend(page);
        }
        Ok(found)
    }

    /// Whether the job would load the file at `location`.
    pub(crate) fn admits(&self, location: &str) -> bool {
        self.settings.files().is_some_and(|source| source.admits(location))
    }

    /// Reads the whole file as this job's next, against the columns it has. Nothing is written.
    pub(crate) async fn preview(&self, location: &str, limit: usize) -> Result<Preview> {
        let schema = self.committer.current_schema().await?.schema;
        self.committer.check_declared_types(&schema)?;
        self.preview_against(schema, location, Extent::whole(limit)).await
    }

    /// Reads the whole file as this job's first, which needs no ledger.
    pub(crate) async fn preview_alone(&self, location: &str, limit: usize) -> Result<Preview> {
        self.preview_against(Schema::default(), location, Extent::whole(limit)).await
    }

    /// As [`Self::preview_alone`], for only the start of the file.
    pub(crate) async fn glance(&self, location: &str, limit: usize) -> Result<Preview> {
        self.preview_against(Schema::default(), location, Extent { chunks: 1, rows: limit }).await
    }

    /// Widens the schemas as a run would, but only here.
    async fn preview_against(
        &self,
        table: Schema,
        location: &str,
        extent: Extent,
    ) -> Result<Preview> {
        let missing = || Error::blocked(format!("there is no file {location}. Check the path"));
        let object = self.io.store.stat(location).await?.ok_or_else(missing)?;
        let mut table = Arc::new(table);
        let mut source = self.committer.source_schema(&table).await?;
        let mut widened = Vec::new();
        loop {
            let error = match self.read_preview(object.clone(), [&table, &source], extent).await {
                Ok(preview) => {
                    return Ok(Preview {
                        warnings: [widened, preview.warnings].concat(),
                        ..preview
                    });
                }
                Err(error) => error,
            };
            let Some(Outgrown { needs, is_of_source }) = error.outgrown() else {
                return Err(error.about(location));
            };
            if *is_of_source || self.settings.shaping.sql.is_none() {
                source = Arc::new(source.widened(&source.widenings(needs)));
            }
            if !is_of_source {
                let widenings = table.widenings(needs);
                widened
                    .extend(widenings.iter().map(|change| format!("a run would widen {change}")));
                table = Arc::new(table.widened(&widenings));
            }
        }
    }

    async fn read_preview(
        &self,
        object: Object,
        [table, base]: [&Arc<Schema>; 2],
        extent: Extent,
    ) -> Result<Preview> {
        let Object { location, fingerprint, size, .. } = object;
        let supplied = self
            .settings
            .files()
            .filter(|source| location.starts_with(&source.root))
            .map(|source| source.columns(&location));
        let file = self.loader.source_file(&location, supplied.unwrap_or_default());
        let base = base.clone();
        let lookups = self.loader.latest_lookups(&mut Manifest::default()).await?;
        let shaper = self.loader.shaper("", None, table, &lookups).await?;
        let settings = self.settings.clone();

        let pinned = Pinned {
            store: self.io.store.clone(),
            location: location.clone(),
            fingerprint: Some(fingerprint),
            size,
            progress: None,
        };
        let input =
            pinned.open(None, ContentHash { offset: size, ..ContentHash::default() }).await?;
        let source = input.clone();
        let read = move || read_twice(file, source, &base, (&shaper, &settings), location, extent);
        self.io.compute.run(read).await.map_err(|error| input.explain(error))
    }
}

/// Reads the file once for its schema, and again for its rows.
fn read_twice(
    file: Arc<SourceFile>,
    input: Arc<Fetched>,
    base: &Arc<Schema>,
    (shaper, settings): (&Shaper, &Settings),
    location: String,
    extent: Extent,
) -> Result<Preview> {
    let mut reader = Reader::open(file.clone(), input.clone(), base.clone())?;
    let mut shape = Shape::default();
    for _ in 0..extent.chunks {
        let Some(chunk) = reader.next_chunk()? else { break };
        chunk.observe(&mut shape)?;
    }
    let schema = Arc::new(base.extended(&shape, &file.options)?);
    let description = reader.description().clone();

    let mut reader = Reader::open(file.clone(), input, base.clone())?;
    let mut output = Output::default();
    let mut rows = Vec::new();
    for _ in 0..extent.chunks {
        let Some(chunk) = reader.next_chunk()? else { break };
        let decoded = chunk.decode(&schema)?;
        shaper.room.check(&[&chunk], &decoded.findings, [base, &schema])?;
        let shaped = shaper.shape(&chunk, decoded, &schema, &location);
        let shaped = shaped.map_err(|error| error.after_rows(output.counts.read))?;
        let stored =
            shaped.schema.as_ref().unwrap_or(&schema).columns.iter().filter(|it| !it.is_dropped());
        let names: Vec<_> = stored.map(|column| column.name.as_str()).chain([RESCUED]).collect();
        add_rows(&shaped.rows.batch, &names, extent.rows, &mut rows)?;
        output.add(shaped.counts, shaped.findings, shaped.schema);
    }

    let (mut warnings, held) = match output.findings.verdict(&file.options) {
        Ok(warnings) => (warnings, None),
        Err(bad) => (Vec::new(), Some(bad.to_string())),
    };
    warnings.extend(output.rule_news(settings));
    let columns = columns(&output.made_schema.unwrap_or(schema).columns);
    let count = output.counts.rows;
    Ok(Preview { file: location, description, columns, count, rows, warnings, held })
}
