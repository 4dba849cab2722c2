//! The rows that rules have set aside: reading them, and putting them through the job again.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array},
    compute::filter_record_batch,
    datatypes::{Schema as ArrowSchema, SchemaRef},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use lakemark_formats::{SOURCE_FILE, Schema};

use super::{
    Load, Loader, Tally, apply_write_mode, output_root,
    sink::{Output, Sequence, Sink, quarantine_schema},
};
use crate::{
    Error, Result,
    commit::{Basis, Begin, OpenBatch, Prepared},
    config::WriteMode,
    ledger::{BatchKind, Quarantine},
    model::{
        DataFile,
        rows::{ORDER, SEQUENCE},
        sql::Relation,
    },
    rewrite::AtDeadline,
    table::TableReader,
    write::Writer,
};

/// What messages call the rows' source.
const KEY: &str = "the quarantine";

/// The quarantine as a table: the source's columns, the lineage and the rule.
pub(super) struct Quarantined {
    name: String,
    quarantine: Arc<Quarantine>,
    reader: TableReader,
}

impl Quarantined {
    pub(super) fn all_rows(&self) -> BoxStream<'static, Result<RecordBatch>> {
        self.rows(self.quarantine.files.clone())
    }

    fn rows(&self, files: Vec<DataFile>) -> BoxStream<'static, Result<RecordBatch>> {
        let quarantine = self.quarantine.clone();
        let live = move |batch: Result<(usize, RecordBatch)>| {
            let (_, rows) = batch?;
            let origins = TableReader::origins(&rows)?;
            let keeps: BooleanArray =
                origins.map(|(batch, key)| quarantine.is_live(batch, key)).collect();
            Ok(filter_record_batch(&rows, &keeps)?)
        };
        self.reader.rows(files).map(live).boxed()
    }
}

impl Relation for Quarantined {
    fn name(&self) -> &str {
        &self.name
    }

    /// Without the last column, which only an upsert needs.
    fn schema(&self) -> SchemaRef {
        let fields = self.reader.schema.fields();
        Arc::new(ArrowSchema::new(&fields[..fields.len() - 1]))
    }

    fn row_counts(&self) -> Vec<Option<u64>> {
        vec![None; self.quarantine.files.len()]
    }

    fn bounds(&self, column: usize) -> Result<[ArrayRef; 2]> {
        let ty = self.reader.schema.field(column).data_type();
        Ok([(); 2].map(|()| new_null_array(ty, self.quarantine.files.len())))
    }

    fn read(&self, files: &[usize], columns: &[usize]) -> BoxStream<'static, Result<RecordBatch>> {
        let files = files.iter().map(|&file| self.quarantine.files[file].clone()).collect();
        let columns = columns.to_vec();
        self.rows(files).map(move |rows| Ok(rows?.project(&columns)?)).boxed()
    }
}

impl Loader {
    /// The rows that are in the quarantine now, as the table `name`.
    pub(crate) async fn quarantined(&self, name: &str) -> Result<Arc<dyn Relation>> {
        Ok(Arc::new(self.current_quarantine(name).await?))
    }

    pub(super) async fn current_quarantine(&self, name: &str) -> Result<Quarantined> {
        let quarantine = match self.ledger.find_head().await? {
            Some(head) => self.committer.manifests.quarantine(&head.value).await?,
            None => Quarantine::default(),
        };
        let table = self.committer.current_schema().await?.schema;
        let source = self.committer.source_schema(&Arc::new(table)).await?;
        Ok(self.read_quarantine(name, quarantine, &source))
    }

    fn read_quarantine(&self, name: &str, quarantine: Quarantine, source: &Schema) -> Quarantined {
        let reader =
            TableReader::new(&self.io, &self.settings.quarantine_root(), quarantine_schema(source))
                .catching_up_with(source, self.settings.read.time_zone);
        Quarantined { name: name.to_owned(), quarantine: Arc::new(quarantine), reader }
    }
}

impl Load<'_> {
    /// Puts the quarantined rows through today's query and rules. One commit adds those that pass,
    /// and leaves only the others in the quarantine.
    pub(crate) async fn replay(&self, tally: &mut Tally) -> Result<()> {
        let committer = &self.loader.committer;
        let replay = async |_: &mut Tally| {
            let basis = committer.basis().await?;
            let begin = Begin::New { head: &basis.head, kind: BatchKind::Replay, run: self.run };
            committer
                .transact(begin, self.deadline, async |batch| {
                    self.prepare_replay(batch, &basis).await
                })
                .await
        };
        let attempt = async || self.widening(tally, replay).await;
        let replayed = committer.until_committed(self.deadline, attempt).await?;
        tally.add(replayed);
        Ok(())
    }

    async fn prepare_replay(
        &self,
        batch: &OpenBatch<'_>,
        basis: &Basis,
    ) -> Result<(Prepared, Tally)> {
        let loader = self.loader;
        // With the head held, no other replay can take these rows, nor an unload take them back.
        let head = batch.hold_head().await?;
        let quarantine = loader.committer.manifests.quarantine(&head).await?;
        let mut tally = Tally::default();
        if quarantine.files.is_empty() {
            return Ok((Prepared::Empty, tally));
        }

        // A source's column that came after `basis` was read may be among these rows.
        let table = Arc::new(loader.committer.current_schema().await?.schema);
        let basis = &Basis {
            source: loader.committer.source_schema(&table).await?,
            schema: table,
            ..basis.clone()
        };
        let mut manifest = basis.new_manifest();
        manifest.replayed = quarantine.files.iter().map(|file| file.path.clone()).collect();
        let lookups = loader.latest_lookups(&mut manifest).await?;
        let shaper =
            Arc::new(loader.shaper(&batch.id, Some(&basis.head), &basis.schema, &lookups).await?);
        let mut quarantined = loader.read_quarantine(KEY, quarantine, &basis.source);
        quarantined.reader = quarantined.reader.for_rewriting();

        let mode = if self.mode == WriteMode::Upsert { self.mode } else { WriteMode::Append };
        let is_ranked = basis.schema.column(SEQUENCE).is_some() || mode == WriteMode::Upsert;
        let mut sink = Sink::new(batch, KEY, Sequence::None);
        let mut output = Output::default();
        let fill = async |writer: &mut Writer<'_>| {
            let mut batches = quarantined.all_rows();
            while let Some(rows) = batches.try_next().await? {
                self.deadline.check(&loader.runtime)?;
                let ranks =
                    rows.column_by_name(ORDER).map(|ranks| ranks.as_string::<i32>().clone());
                sink.sequence = match ranks {
                    Some(ranks) if is_ranked && ranks.null_count() == 0 => Sequence::Kept(ranks),
                    _ => Sequence::None,
                };
                let (shaper, source) = (shaper.clone(), basis.source.clone());
                let shape = move || {
                    shaper.shape_again(&rows, &source).map_err(|error| with_file(error, &rows))
                };
                let shaped = loader.io.compute.run(shape).await?;
                let stored = shaped.schema.clone().unwrap_or_else(|| basis.schema.clone());
                sink.write(shaped, [&basis.source, &stored], &mut output, writer).await?;
            }
            sink.flush(&mut output).await?;
            self.agree_on_result(basis, &output).await
        };
        manifest.adds =
            Writer::for_load(batch, output_root(&loader.settings, mode)).collect(fill).await?;

        let warnings = output.findings.warnings();
        self.account_for(batch, KEY, output, warnings, &mut manifest, &mut tally).await;
        let key = self.known_primary_key().await?;
        apply_write_mode(batch, mode, &key, &mut manifest, &mut None, AtDeadline::GoOn).await?;
        Ok((manifest.into(), tally))
    }
}

/// Names the file of the row at fault, since a row's number in the quarantine means nothing.
fn with_file(error: Error, rows: &RecordBatch) -> Error {
    let keys = rows.column_by_name(SOURCE_FILE).map(|keys| keys.as_string::<i32>());
    match keys.zip(error.row()) {
        Some((keys, row)) => error.about(format_args!("a quarantined row of {}", keys.value(row))),
        None => error,
    }
}
