//! A query that is parsed, and the names of its result's columns.

use std::{ops::ControlFlow, sync::Arc};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::{
    datasource::provider_as_source,
    logical_expr::Volatility,
    sql::{
        parser::Statement as FusionStatement,
        resolve::resolve_table_references,
        sqlparser::{
            ast::{self, Expr, SetExpr, Spanned, Statement, Visit, Visitor},
            keywords::Keyword,
            tokenizer::Token,
        },
    },
};
use lakemark_core::{
    Error, Result,
    config::suggest,
    ports::sql::{Environment, Query, Relation, RowQuery, TableQuery},
};
use lakemark_formats::{OWN_COLUMNS, folded};

use crate::{
    error::explain,
    row_by_row,
    rows::RowPlan,
    session::{DEFAULTS, Session},
    tables::{Scanner, TablePlan},
    text::{Text, check_depth},
    unsound::{self, Objection},
};

/// What DataFusion's planner takes for functions, though its registry lacks them.
const SYNTAX: [&str; 5] = ["unnest", "unnest_outer", "struct", "named_struct", "map"];

pub(crate) struct ParsedQuery {
    pub(crate) text: Arc<Text>,
    pub(crate) query: Box<ast::Query>,
    tables: Vec<String>,
    is_volatile: bool,
}

impl ParsedQuery {
    pub(crate) fn new(written: &str) -> Result<Self> {
        let text = Text::new(written)?;
        let query = text.parse(|parser| {
            let starts = [Keyword::SELECT, Keyword::WITH, Keyword::VALUES, Keyword::FROM];
            let first = parser.peek_token();
            match &first.token {
                Token::Word(word) if starts.contains(&word.keyword) => parser.parse_query(),
                Token::LParen => parser.parse_query(),
                _ => parser.expected("a query, which starts with SELECT or WITH", first),
            }
        })?;
        check_depth(&query)?;
        let is_volatile = survey(&query, &text)?;

        let statement = FusionStatement::Statement(Box::new(Statement::Query(query.clone())));
        let (tables, _) =
            resolve_table_references(&statement, false).map_err(|error| explain(&error, &text))?;
        let tables = tables.iter().map(|table| table.to_vec().join(".")).collect();
        Ok(Self { text: Arc::new(text), query, tables, is_volatile })
    }

    pub(crate) fn session(
        &self,
        tables: &[Arc<dyn Relation>],
        environment: Environment,
    ) -> Result<Session> {
        let mut session = Session::new(environment).map_err(Error::bug)?;
        for table in tables {
            let scanner = Scanner::new(table.clone(), environment.zone);
            session.add_table(table.name(), provider_as_source(Arc::new(scanner)));
        }
        Ok(session)
    }

    /// `planned` with each name spelt as its alias is, or else as in one of the `inputs`.
    pub(crate) fn spelt(&self, planned: &Schema, inputs: &[SchemaRef]) -> SchemaRef {
        let field = |field: &Arc<Field>| {
            let name = self.spelling(field.name(), inputs);
            // Ranks and lengths are unsigned, which a table could hold only as decimals.
            let ty = match field.data_type() {
                DataType::UInt64 => DataType::Int64,
                other => other.clone(),
            };
            Field::new(name.unwrap_or(field.name()), ty, true)
        };
        Arc::new(Schema::new(planned.fields().iter().map(field).collect::<Vec<_>>()))
    }

    /// `None` if DataFusion has named the column after its expression.
    fn spelling<'a>(&'a self, planned: &'a str, inputs: &'a [SchemaRef]) -> Option<&'a str> {
        let columns = inputs.iter().flat_map(|schema| schema.fields());
        let mut columns = columns.map(|field| field.name().as_str());
        // `payload.id` is planned as `source.payload[id]`.
        let member = || planned.strip_suffix(']')?.rsplit_once('[').map(|(_, member)| member);
        self.text
            .alias(planned)
            .or_else(|| columns.find(|name| folded(name) == planned))
            .or_else(|| self.text.spelling(planned))
            .or_else(|| member().filter(|member| self.mentions(member)))
    }

    /// Fails unless a table could store each column of `planned` under a name of its own.
    pub(crate) fn check_names(&self, planned: &Schema, inputs: &[SchemaRef]) -> Result<()> {
        let mut taken = Vec::new();
        for (index, field) in planned.fields().iter().enumerate() {
            let position = index + 1;
            let fault = match self.spelling(field.name(), inputs).map(folded) {
                None => format!("column {position} of the result, {}, has no name", field.name()),
                Some(name) if taken.contains(&name) => {
                    format!("the result has two columns {name:?}")
                }
                Some(name) if OWN_COLUMNS.contains(&&*name) && self.text.alias(&name).is_some() => {
                    format!("{name:?} is one of Lakemark's own columns")
                }
                Some(name) => {
                    taken.push(name);
                    continue;
                }
            };
            return Err(Error::config(format!("{fault}. Give it a name of its own with AS")));
        }
        Ok(())
    }
}

impl Query for ParsedQuery {
    fn text(&self) -> &str {
        &self.text.written
    }

    fn tables(&self) -> &[String] {
        &self.tables
    }

    fn mentions(&self, name: &str) -> bool {
        self.text.spelling(&folded(name)).is_some()
    }

    fn has_wildcard(&self) -> bool {
        self.text.has_wildcard
    }

    fn is_volatile(&self) -> bool {
        self.is_volatile
    }

    fn check_row_by_row(&self) -> Result<()> {
        row_by_row::check(&self.query, &self.text)
    }

    fn for_rows(
        &self,
        source: &SchemaRef,
        lookups: &[Arc<dyn Relation>],
        environment: Environment,
    ) -> Result<Box<dyn RowQuery>> {
        Ok(Box::new(RowPlan::new(self, source, lookups, environment)?))
    }

    fn for_tables(
        &self,
        tables: &[Arc<dyn Relation>],
        environment: Environment,
    ) -> Result<Box<dyn TableQuery>> {
        Ok(Box::new(TablePlan::new(self, tables, environment)?))
    }
}

/// Refuses unknown functions, unsound syntax, and statements within a query. Returns whether any
/// function depends
/// on the time or on chance.
pub(crate) fn survey(node: &impl Visit, text: &Text) -> Result<bool> {
    let mut survey = Survey { text, is_volatile: false };
    node.visit(&mut survey).break_value().map_or(Ok(survey.is_volatile), Err)
}

struct Survey<'a> {
    text: &'a Text,
    is_volatile: bool,
}

impl Survey<'_> {
    fn refuse(&self, objection: Option<Objection>) -> ControlFlow<Error> {
        let Some((words, span)) = objection else { return ControlFlow::Continue(()) };
        let place = self.text.place(span.start);
        ControlFlow::Break(Error::config(format!("it cannot be run{place}: {words}")))
    }

    fn refuse_writing(&self, node: &impl Spanned) -> ControlFlow<Error> {
        let place = self.text.place(node.span().start);
        ControlFlow::Break(Error::config(format!(
            "only a query is allowed, and this writes{place}"
        )))
    }
}

impl Visitor for Survey<'_> {
    type Break = Error;

    fn pre_visit_statement(&mut self, statement: &Statement) -> ControlFlow<Error> {
        self.refuse_writing(statement)
    }

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<Error> {
        match &*query.body {
            SetExpr::Select(select) if select.into.is_some() => self.refuse_writing(&**select),
            body => self.refuse(unsound::in_sets(body)),
        }
    }

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<Error> {
        self.refuse(unsound::in_select(select))
    }

    fn pre_visit_table_factor(&mut self, table: &ast::TableFactor) -> ControlFlow<Error> {
        self.refuse(unsound::in_table(table))
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        let Expr::Function(call) = expr else { return ControlFlow::Continue(()) };
        let name = call.name.to_string();
        if let Some(function) = DEFAULTS.scalar_functions().get(&name) {
            self.is_volatile |= function.signature().volatility != Volatility::Immutable;
            return ControlFlow::Continue(());
        }
        let others =
            DEFAULTS.aggregate_functions().keys().chain(DEFAULTS.window_functions().keys());
        let mut known: Vec<_> = others
            .chain(DEFAULTS.scalar_functions().keys())
            .map(String::as_str)
            .chain(SYNTAX)
            .collect();
        if known.contains(&name.as_str()) {
            return ControlFlow::Continue(());
        }
        known.sort_unstable();
        ControlFlow::Break(Error::config(format!(
            "there is no function {name:?}{}{}",
            self.text.place(call.name.span().start),
            suggest(&name, known.into_iter())
        )))
    }
}
