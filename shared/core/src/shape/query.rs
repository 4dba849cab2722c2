//! Putting rows through a job's query, and fitting its result to the table.

use std::sync::Arc;

use arrow::{
    array::{Array, AsArray, RecordBatch, RecordBatchOptions, new_null_array},
    compute::take,
    datatypes::{DataType, Field as ArrowField, Schema as ArrowSchema, SchemaRef},
};
use lakemark_formats::{
    Chunk, Decoded, Field, Findings, OWN_COLUMNS, Overlay, RESCUED, SOURCE_FILE, Schema, Shape,
    SourceFile, Type, conform, join_rescued, same_name,
};

use super::{Counts, MEND, Room, Rows, bound::BySchema, lineage::Keys};
use crate::{
    Error, Result,
    config::{Settings, Sql},
    model::{
        error::shell_word,
        rows::{is_rescued, with_columns},
        sql::{Environment, Query, Relation, RowQuery},
    },
};

/// Treats a query's result as a typed file, so that its names, types and partition values follow
/// the same rules.
pub(crate) struct ResultFitter {
    settings: Arc<Settings>,
    file: Arc<SourceFile>,
}

impl ResultFitter {
    pub(crate) fn new(settings: &Arc<Settings>) -> Self {
        let file = SourceFile {
            overlay: Overlay::default(),
            name: String::new(),
            supplied: Vec::new(),
            folder_bytes: settings.folder_bytes(),
            options: settings.table_options().clone(),
        };
        Self { settings: settings.clone(), file: Arc::new(file) }
    }

    /// `select *` brings the lineage of its input along if the query names that elsewhere.
    fn chunk(&self, result: &RecordBatch) -> Result<Chunk> {
        let fields = result.schema_ref().fields().iter().enumerate();
        let users =
            fields.filter(|(_, field)| !OWN_COLUMNS.iter().any(|own| same_name(own, field.name())));
        let indexes: Vec<_> = users.map(|(index, _)| index).collect();
        Ok(Chunk::of_batch(self.file.clone(), &result.project(&indexes)?)?)
    }

    /// `table` with room for the columns of `result`.
    pub(crate) fn schema(&self, table: &Schema, result: &SchemaRef) -> Result<Schema> {
        let mut shape = Shape::default();
        self.chunk(&RecordBatch::new_empty(result.clone()))?.observe(&mut shape)?;
        self.check_needed(result)?;
        for made in Schema::default().extended(&shape, &self.file.options)?.columns {
            match table.column(&made.name) {
                Some(ours) if self.may_widen(ours, &made.ty) => {}
                Some(ours) if ours.ty.contradicts(&made.ty) && !holds(&ours.ty, &made.ty) => {
                    return Err(self.mismatch(ours, &made.ty));
                }
                _ => {}
            }
        }
        Ok(table.extended(&shape, &self.file.options)?)
    }

    fn may_widen(&self, ours: &Field, made: &Type) -> bool {
        self.file.options.widen && ours.ty.may_widen_for(made)
    }

    /// Without such a column, every row would have null there.
    fn check_needed(&self, result: &ArrowSchema) -> Result<()> {
        let Settings { partition_by, shaping, changes, .. } = &*self.settings;
        let is_part =
            |name: &&String| shaping.date_parts.iter().any(|part| part.column() == **name);
        let plain =
            partition_by.iter().filter(|name| !is_part(name)).map(|name| ("partition_by", name));
        let keys = changes.primary_key.iter().map(|name| ("primary_key", name));
        let order = changes.order_by.iter().map(|name| ("order_by", name));
        let is_made =
            |name: &str| result.fields().iter().any(|field| same_name(field.name(), name));
        match plain.chain(keys).chain(order).find(|(_, name)| !is_made(name)) {
            Some((key, name)) => Err(Error::config(format!(
                "`{key}` names {name:?}, which is not a column of the result of `sql`. Select it"
            ))),
            None => Ok(()),
        }
    }

    fn mismatch(&self, ours: &Field, made: &Type) -> Error {
        let Field { name, ty, .. } = ours;
        Error::config(format!(
            "the table has the column {name:?} as {ty}, and `sql` makes it {made}. Cast it in the \
             query, or retype it with `lakemark schema {} --retype {}`",
            self.settings.name,
            shell_word(&format!("{name}={}", ty.as_declared(made)))
        ))
    }

    pub(crate) fn fit(&self, result: &RecordBatch, schema: &Schema) -> Result<Decoded> {
        Ok(self.chunk(result)?.decode(schema)?)
    }
}

/// Whether a column of type `ours` takes values of another type. One that is too large is rescued.
fn holds(ours: &Type, made: &Type) -> bool {
    use Type::{Byte, Decimal, Double, Float, Integer, Long, Short};
    match (made, ours) {
        (Byte | Short | Integer | Long, Long | Decimal(..) | Double) | (Float, Double) => true,
        (Decimal(digits, scale), Decimal(our_digits, our_scale)) => {
            scale <= our_scale && digits - scale <= our_digits - our_scale
        }
        _ => false,
    }
}

/// A job's query over its source.
pub(crate) struct QueryStep {
    query: Arc<dyn Query>,
    lookups: Vec<Arc<dyn Relation>>,
    environment: Environment,
    /// The table's schema when the batch began.
    table: Arc<Schema>,
    room: Room,
    fitter: ResultFitter,
    plans: BySchema<Plan>,
}

/// The query for one schema of the source.
struct Plan {
    input: SchemaRef,
    query: Box<dyn RowQuery>,
    /// The table's schema, with room for the result.
    schema: Arc<Schema>,
}

impl QueryStep {
    pub(crate) fn new(
        settings: &Arc<Settings>,
        sql: &Sql,
        lookups: Vec<Arc<dyn Relation>>,
        (table, room): (Arc<Schema>, Room),
        environment: Environment,
    ) -> Self {
        let (query, fitter) = (sql.query.clone(), ResultFitter::new(settings));
        Self { query, lookups, environment, table, room, fitter, plans: BySchema::new() }
    }

    fn plan(&self, source: &Schema) -> Result<Plan> {
        let field = |column: &Field| {
            ArrowField::new(&column.name, column.ty.to_arrow().unwrap_or(DataType::Null), true)
        };
        let own = [SOURCE_FILE, RESCUED].into_iter().filter(|name| self.query.mentions(name));
        let own = own.map(|name| ArrowField::new(name, DataType::Utf8, true));
        let fields: Vec<_> =
            source.columns.iter().filter(|it| !it.is_dropped()).map(field).chain(own).collect();
        let input = Arc::new(ArrowSchema::new(fields));

        let query =
            self.query.for_rows(&input, &self.lookups, self.environment).map_err(|error| {
                let remedy = match error.names_column() {
                    true => ". If files are yet to bring it, declare it under `columns`",
                    false => "",
                };
                error.about("`sql`").and(remedy)
            })?;
        let schema = Arc::new(self.fitter.schema(&self.table, &query.schema())?);
        Ok(Plan { input, query, schema })
    }

    /// The rows that `source` makes, and their schema. Each inherits what was rescued of its own.
    pub(super) fn apply(
        &self,
        source: &Rows,
        schema: &Arc<Schema>,
        keys: &Keys,
        counts: &mut Counts,
    ) -> Result<(Rows, Arc<Schema>, Findings)> {
        let plan = self.plans.get(schema, || self.plan(schema))?;
        let (made, makers) =
            plan.query.apply(&input(source, &plan.input, keys)?).map_err(|error| {
                let remedy = if error.row().is_some() { MEND } else { "" };
                source
                    .blame(error.about("`sql` fails"), |name| self.query.mentions(name))
                    .and(remedy)
            })?;
        let made = self.fitter.chunk(&made)?;
        let Decoded { mut batch, findings, .. } = made.decode(&plan.schema)?;
        self.room.check(&[&made], &findings, [&self.table, &plan.schema])?;

        if let Some(rescued) = source.batch.column_by_name(RESCUED) {
            let mut inherited = take(rescued, &makers, None)?;
            if let Some(own) = batch.column_by_name(RESCUED) {
                inherited = join_rescued(&inherited, own)?;
            }
            batch = with_columns(&batch, [(RESCUED, inherited)])?;

            let read: Vec<_> =
                schema.columns.iter().filter(|column| self.query.mentions(&column.name)).collect();
            let is_lost = |row: &usize| {
                rescued.is_valid(*row)
                    && makers.values().binary_search(&(*row as u32)).is_err()
                    && read
                        .iter()
                        .any(|column| is_rescued(&column.name, *row, &source.batch, schema))
            };
            counts.left_in_doubt = (0..rescued.len()).filter(is_lost).count() as u64;
        }
        let origins = take(&source.origins, &makers, None)?.as_primitive().clone();
        Ok((Rows { batch, origins }, plan.schema.clone(), findings))
    }
}

/// `rows` with every column of `schema`, so that a column which only earlier files had is null.
fn input(rows: &Rows, schema: &SchemaRef, keys: &Keys) -> Result<RecordBatch> {
    let count = rows.origins.len();
    let column = |field: &Arc<ArrowField>| {
        let values = match rows.batch.column_by_name(field.name()) {
            _ if field.name() == SOURCE_FILE => keys.column(&rows.origins)?,
            Some(values) => values.clone(),
            None => return Ok(new_null_array(field.data_type(), count)),
        };
        Ok(conform(&values, field.data_type())?)
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(count));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}
