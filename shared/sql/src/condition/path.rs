//! The columns and nested fields that a condition names.

use std::ops::ControlFlow;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array},
    datatypes::DataType,
};
use datafusion::sql::sqlparser::ast::{AccessExpr, Expr, Ident, visit_expressions};
use lakemark_core::{Error, Result};
use lakemark_formats::{Field, Schema, Type, conform};

use crate::text::Text;

/// The name that `expr` is, as it was written, with dots between its steps.
pub(super) fn name_of(expr: &Expr, text: &Text) -> Option<String> {
    let spelt = |ident: &Ident| text.spelling(&ident.value).unwrap_or(&ident.value).to_owned();
    match expr {
        Expr::Identifier(ident) => Some(spelt(ident)),
        Expr::CompoundIdentifier(steps) => {
            Some(steps.iter().map(spelt).collect::<Vec<_>>().join("."))
        }
        _ => None,
    }
}

pub(super) fn names_in(expr: &Expr, text: &Text) -> Vec<String> {
    let mut names = Vec::new();
    let mut members = Vec::new();
    let _ = visit_expressions(expr, |part| {
        // In `items[1].sku`, the last step is parsed as a name too.
        if let Expr::CompoundFieldAccess { access_chain, .. } = part {
            members.extend(access_chain.iter().filter_map(|access| match access {
                AccessExpr::Dot(member) => Some(std::ptr::from_ref(member)),
                _ => None,
            }));
        }
        if !members.contains(&std::ptr::from_ref(part)) {
            names.extend(name_of(part, text));
        }
        ControlFlow::<()>::Continue(())
    });
    names
}

/// A column, or a field within one.
pub(super) struct Path {
    /// The table's names.
    steps: Vec<String>,
    pub(super) ty: DataType,
}

impl Path {
    pub(super) fn new(name: &str, schema: &Schema) -> Result<Self> {
        // A misspelt name would otherwise drop every row.
        let unknown = || {
            Error::content(format!(
                "a condition names the column {name:?}, which neither the file nor the table has. \
                 Correct it, or declare the column under `columns`"
            ))
            .in_column(name)
        };
        let (top, rest) = match name.split_once('.') {
            Some(parts) if schema.column(name).is_none() => parts,
            _ => (name, ""),
        };
        let mut field = schema.column(top).ok_or_else(unknown)?;
        let mut steps = vec![field.name.clone()];
        for step in rest.split('.').filter(|step| !step.is_empty()) {
            field = match &field.ty {
                Type::Struct(members) => Field::called(members, step)
                    .filter(|it| !it.is_dropped())
                    .ok_or_else(unknown)?,
                Type::Unknown => break,
                _ => return Err(unknown()),
            };
            steps.push(field.name.clone());
        }
        Ok(Self { steps, ty: field.ty.to_arrow().unwrap_or(DataType::Null) })
    }

    pub(super) fn column(&self) -> &str {
        &self.steps[0]
    }

    /// `None` if these rows do not have it.
    pub(super) fn find(&self, rows: &RecordBatch) -> Option<ArrayRef> {
        let column = rows.column_by_name(self.column())?;
        let member = |parent: &ArrayRef, step: &String| {
            parent.as_struct_opt()?.column_by_name(step).cloned()
        };
        self.steps[1..].iter().try_fold(column.clone(), |parent, step| member(&parent, step))
    }

    pub(super) fn values(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        match self.find(rows).filter(|values| values.null_count() < values.len()) {
            Some(values) => Ok(conform(&values, &self.ty)?),
            None => Ok(new_null_array(&self.ty, rows.num_rows())),
        }
    }
}
