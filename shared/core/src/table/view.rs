//! One version of a table, for a query to read.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch, new_null_array},
    compute::concat,
    datatypes::{Schema as ArrowSchema, SchemaRef},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use lakemark_formats::{Field, FieldNames, OWN_COLUMNS, stored_fields};
use serde::{Deserialize, Serialize};

use super::{Snapshot, TableReader, bounds::bounds};
use crate::{
    Result,
    model::{
        DataFile,
        rows::SEQUENCE,
        sql::{Query, Relation},
    },
    ports::FileIo,
};

/// It says all that reading takes, so a saved batch can go on with the same version.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct View {
    pub(crate) name: String,
    pub(crate) table_id: String,
    pub(crate) version: u64,
    pub(crate) root: String,
    pub(crate) columns: Vec<Field>,
    pub(crate) files: Vec<DataFile>,
    /// Those of every file, which are saved only here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    field_names: Option<Arc<FieldNames>>,
}

impl View {
    pub(crate) fn of(name: &str, root: &str, table: &Snapshot) -> Result<Self> {
        table.check_readable()?;
        let mut files: Vec<_> = table.files().cloned().collect();
        files.sort_by_key(|file| file.modification_time);
        Ok(Self {
            name: name.to_owned(),
            table_id: table.id().to_owned(),
            version: table.version,
            root: root.to_owned(),
            columns: table.columns()?,
            field_names: files.first().and_then(|file| file.field_names.clone()),
            files,
        })
    }

    /// Leaves the columns that `query` may read. What Lakemark adds to a table is there only for a
    /// query that asks for it by name.
    pub(crate) fn for_query(mut self, query: &dyn Query) -> Self {
        self.columns.retain(|Field { name, .. }| {
            let is_own = OWN_COLUMNS.contains(&name.as_str()) || name == SEQUENCE;
            query.mentions(name) || (query.has_wildcard() && !is_own)
        });
        self
    }

    pub(crate) fn relation(self, io: &FileIo) -> Arc<dyn Relation> {
        let schema = Arc::new(ArrowSchema::new(stored_fields(&self.columns)));
        let reader = TableReader::new(io, &self.root, schema);
        Arc::new(Readable { view: self, reader })
    }
}

struct Readable {
    view: View,
    reader: TableReader,
}

impl Relation for Readable {
    fn name(&self) -> &str {
        &self.view.name
    }

    fn schema(&self) -> SchemaRef {
        self.reader.schema.clone()
    }

    fn row_counts(&self) -> Vec<Option<u64>> {
        self.view.files.iter().map(|file| file.stats().num_records).collect()
    }

    fn bounds(&self, column: usize) -> Result<[ArrayRef; 2]> {
        let field = self.reader.schema.field(column);
        let unknown = new_null_array(field.data_type(), 2);
        let pairs = self
            .view
            .files
            .iter()
            .map(|file| bounds(file, field).unwrap_or_else(|| unknown.clone()));
        let pairs: Vec<_> = pairs.collect();
        let side = |side: usize| {
            let values: Vec<_> = pairs.iter().map(|pair| pair.slice(side, 1)).collect();
            concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())
        };
        Ok([side(0)?, side(1)?])
    }

    fn read(&self, files: &[usize], columns: &[usize]) -> BoxStream<'static, Result<RecordBatch>> {
        let names: Vec<_> =
            columns.iter().map(|&column| self.reader.schema.field(column).name()).collect();
        let View { files: all, field_names, .. } = &self.view;
        let named =
            |&file: &usize| DataFile { field_names: field_names.clone(), ..all[file].clone() };
        let files = files.iter().map(named).collect();
        self.reader.only(&names).rows(files).map_ok(|(_, rows)| rows).boxed()
    }
}
