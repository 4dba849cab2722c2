//! What PostgreSQL says of a source's columns, and how to select each.

use lakemark_core::{
    ReadOptions, Type,
    config::Rows,
    ports::{LoggedTable, SourceColumn, TableShape},
};
use tokio_postgres::{
    Client, Column,
    types::{Kind, Type as PgType},
};

use super::DriverResult;
use crate::database::{
    MAX_DIGITS, positions,
    sql::{quoted, relation},
};

const PRIMARY_KEY: &str = "SELECT a.attname::text \
    FROM pg_index i, unnest(i.indkey) WITH ORDINALITY k(attnum, place), pg_attribute a \
    WHERE i.indrelid = $1::text::regclass AND i.indisprimary AND k.place <= i.indnkeyatts \
    AND a.attrelid = i.indrelid AND a.attnum = k.attnum \
    ORDER BY k.place";
const UNREADABLE: &str = "SELECT attname::text FROM pg_attribute \
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped \
    AND NOT has_column_privilege(attrelid, attnum, 'SELECT')";
/// An identity column owns its sequence. Any other column's default depends on one.
const CACHED_SEQUENCES: &str = "SELECT u.relation, u.place::int2, s.seqrelid::regclass::text \
    FROM pg_sequence s JOIN ( \
        SELECT objid AS sequence, refobjid AS relation, refobjsubid AS place FROM pg_depend \
        WHERE classid = 'pg_class'::regclass AND deptype = 'i' \
        UNION ALL SELECT d.refobjid, a.adrelid, a.adnum FROM pg_attrdef a JOIN pg_depend d \
        ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid \
    ) u ON u.sequence = s.seqrelid WHERE s.seqcache > 1";

/// The modifier of a type that has none, such as a `numeric` of any precision.
const NO_MODIFIER: i32 = -1;

/// A source's columns.
pub(super) struct Catalog {
    pub(super) shape: TableShape,
    /// Of each column, as a cast spells it.
    pub(super) type_names: Vec<String>,
    /// What to select for each column.
    pub(super) selections: Vec<String>,
}

impl Catalog {
    /// Preparing a statement needs no grant; only running it does.
    pub(super) async fn read(
        client: &Client,
        rows: &Rows,
        options: &ReadOptions,
        logged: Option<&LoggedTable>,
    ) -> DriverResult<Self> {
        let relation = relation(rows, '"');
        let statement = client.prepare(&format!("SELECT * FROM {relation} s")).await?;
        let names = async |query| match rows {
            Rows::Table(_) => {
                client.query(query, &[&relation]).await?.iter().map(|row| row.try_get(0)).collect()
            }
            Rows::Query(_) => DriverResult::Ok(Vec::<String>::new()),
        };
        let (key, unreadable, sequences) = futures::try_join!(
            names(PRIMARY_KEY),
            names(UNREADABLE),
            client.query(CACHED_SEQUENCES, &[])
        )?;

        // Only what cannot be read is left out, as loaded rows may be known by any other column.
        let is_read = |column: &&Column| {
            let is_in = |names: &[String]| names.iter().any(|name| name == column.name());
            let is_unlogged = logged.is_some_and(|table| is_in(&table.unlogged_columns));
            !is_unlogged
                && (!is_in(&unreadable)
                    || is_in(&key)
                    || options.column_for(column.name()).is_some())
        };
        let mut catalog =
            Self { shape: TableShape::default(), type_names: Vec::new(), selections: Vec::new() };
        for column in statement.columns().iter().filter(is_read) {
            let fills_column = |row: &&tokio_postgres::Row| {
                row.try_get(0).ok() == column.table_oid()
                    && row.try_get(1).ok() == column.column_id()
            };
            let sequence =
                sequences.iter().find(fills_column).map(|row| row.try_get(2)).transpose()?;
            let described = describe(column, sequence);
            catalog.type_names.push(type_name(column));
            // A copy must spell money as the log does.
            let options = Some(options).filter(|_| logged.is_none());
            catalog.selections.push(selection(column, &described.ty, options));
            catalog.shape.columns.push(described);
        }
        catalog.shape.primary_key = positions(&catalog.shape, &key);
        Ok(catalog)
    }
}

/// What has no equal among a table's types is kept as its text.
fn column_type(ty: &PgType, modifier: i32) -> Type {
    match (ty, ty.kind()) {
        (&PgType::BOOL, _) => Type::Boolean,
        (&PgType::INT2, _) => Type::Short,
        (&PgType::INT4, _) => Type::Integer,
        (&PgType::INT8 | &PgType::OID, _) => Type::Long,
        (&PgType::FLOAT4, _) => Type::Float,
        (&PgType::FLOAT8, _) => Type::Double,
        (&PgType::NUMERIC, _) => numeric_type(modifier),
        (&PgType::BYTEA, _) => Type::Binary,
        (&PgType::DATE, _) => Type::Date,
        (&PgType::TIMESTAMP | &PgType::TIMESTAMPTZ, _) => Type::Timestamp,
        (_, Kind::Array(element)) => Type::List(Box::new(column_type(element, modifier))),
        (_, Kind::Domain(base)) => column_type(base, NO_MODIFIER),
        _ => Type::String,
    }
}

/// A `numeric`'s modifier is 4 more than its precision and scale, of 16 bits each.
fn numeric_type(modifier: i32) -> Type {
    let precision = (modifier - 4) >> 16;
    let scale = (modifier - 4) & 0xffff;
    if (1..=i32::from(MAX_DIGITS)).contains(&precision) && scale <= precision {
        Type::Decimal(precision as u8, scale as u8)
    } else {
        Type::String
    }
}

fn describe(column: &Column, cached_sequence: Option<String>) -> SourceColumn {
    let ty = column_type(column.type_(), column.type_modifier());
    let is_ordered = if ty == Type::String {
        [PgType::TEXT, PgType::VARCHAR, PgType::BPCHAR, PgType::NUMERIC].contains(column.type_())
    } else {
        !ty.is_nested() && ![Type::Boolean, Type::Binary].contains(&ty)
    };
    SourceColumn { name: column.name().to_owned(), ty, is_ordered, cached_sequence }
}

/// The column's type, as a cast spells it.
fn type_name(column: &Column) -> String {
    let ty = column.type_();
    format!("{}.{}", quoted(ty.schema(), '"'), quoted(ty.name(), '"'))
}

/// Arrays are printed as JSON, which the loader can parse. Money is printed as the server's locale
/// has it, unless the job declares it a number.
fn selection(column: &Column, ty: &Type, options: Option<&ReadOptions>) -> String {
    let name = format!("s.{}", quoted(column.name(), '"'));
    let declared =
        options.and_then(|options| options.declared(options.renamed(column.name()))?.ty.as_ref());
    let wants_text = declared.is_none_or(|ty| *ty == Type::String);
    match ty {
        _ if *column.type_() == PgType::MONEY && !wants_text => format!("{name}::numeric"),
        // The log keeps the padding that a cast to text would drop.
        _ if *column.type_() == PgType::BPCHAR_ARRAY && options.is_none() => {
            format!("to_json({name})")
        }
        Type::List(element) if **element == Type::String => format!("to_json({name}::text[])"),
        Type::List(_) => format!("to_json({name})"),
        _ => name,
    }
}
