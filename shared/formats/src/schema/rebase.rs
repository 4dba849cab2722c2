//! Carrying what one file added to a schema over to a later schema, without reading the file again.

use super::{Field, Schema, check_limits, names::same_name};
use crate::{NewColumns, ReadOptions, Type};

impl Schema {
    /// This schema, which has grown from `base`, with what a file made of `base`: `wanted`. `None`
    /// unless that file would surely have given the same rows under this schema.
    ///
    /// It compares no more names than it must, so that files which each bring a column do not take
    /// time by the square of their number.
    pub fn rebased(&self, base: &Self, wanted: &Self, options: &ReadOptions) -> Option<Self> {
        if base.columns.is_empty() || options.new_columns != NewColumns::Add {
            return None;
        }
        let columns = fields(&self.columns, &base.columns, &wanted.columns)?;
        check_limits(&columns).is_ok().then_some(Self { columns })
    }
}

fn fields(current: &[Field], base: &[Field], wanted: &[Field]) -> Option<Vec<Field>> {
    let (since, new) = (current.get(base.len()..)?, wanted.get(base.len()..)?);
    // Any other name was chosen with an eye on its neighbours.
    let is_its_own = |field: &Field| {
        let is_namesake = |other: &Field| {
            same_name(&other.name, &field.name) || same_name(&other.source, &field.source)
        };
        same_name(&field.name, &field.source)
            && !field.name.contains('.')
            && !since.iter().any(is_namesake)
    };
    if !new.iter().all(is_its_own) {
        return None;
    }

    let mut rebased = [current, new].concat();
    for (field, (base, wanted)) in rebased.iter_mut().zip(base.iter().zip(wanted)) {
        if field.name != base.name || wanted.name != base.name {
            return None;
        }
        if wanted.ty != base.ty {
            field.ty = ty(&field.ty, &base.ty, &wanted.ty)?;
        }
    }
    Some(rebased)
}

fn ty(current: &Type, base: &Type, wanted: &Type) -> Option<Type> {
    Some(match (current, base, wanted) {
        (Type::Struct(current), Type::Struct(base), Type::Struct(wanted)) => {
            Type::Struct(fields(current, base, wanted)?)
        }
        (Type::List(current), Type::List(base), Type::List(wanted)) => {
            Type::List(Box::new(ty(current, base, wanted)?))
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schema(names: &[&str], ty: &Type) -> Schema {
        let field = |name: &&str| Field::new(name, ty.clone());
        Schema { columns: names.iter().map(field).collect() }
    }

    #[test]
    fn only_a_field_that_is_still_new_is_carried_over() {
        let flat = |names: &[&str]| schema(names, &Type::Long);
        let nested = |names: &[&str]| schema(&["user"], &Type::Struct(flat(names).columns));
        for of in [&flat as &dyn Fn(&[&str]) -> Schema, &nested] {
            let rebased = |wanted| {
                of(&["id", "a"]).rebased(&of(&["id"]), &of(wanted), &ReadOptions::default())
            };
            assert_eq!(rebased(&["id", "b"]), Some(of(&["id", "a", "b"])));
            assert_eq!(rebased(&["id", "A"]), None);
        }
    }
}
