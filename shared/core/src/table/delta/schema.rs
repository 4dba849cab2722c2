//! Delta's JSON spelling of a schema.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Fields};
use lakemark_formats::{Field, Type};
use serde_json::{Value, json};

/// The schema with the fields `ours`, which must include every typed field of `current`. What only
/// `current` knows stays: the order of its fields, their comments, and those without a type.
pub(super) fn merged(ours: &Fields, current: &Value) -> Value {
    let theirs = current["fields"].as_array().map_or(&[][..], Vec::as_slice);
    let places: HashMap<_, _> =
        theirs.iter().enumerate().map(|(place, field)| (field["name"].as_str(), place)).collect();
    // The first group comes before all of theirs. Each other is one of theirs, followed by the new
    // fields that follow it in `ours`.
    let is_untyped =
        |field: &&Value| parse_type(&field["type"]).is_ok_and(|ty| ty.to_arrow().is_none());
    let of_theirs =
        theirs.iter().map(|field| Vec::from_iter(Some(field).filter(is_untyped).cloned()));
    let mut groups: Vec<_> = [Vec::new()].into_iter().chain(of_theirs).collect();

    let mut group = 0;
    for field in ours {
        let mut json = match places.get(&Some(field.name().as_str())) {
            Some(&place) => {
                group = place + 1;
                groups[group].clear();
                theirs[place].clone()
            }
            None => json!({"name": field.name(), "type": null, "nullable": true, "metadata": {}}),
        };
        json["type"] = type_json(field.data_type(), &json["type"]);
        groups[group].push(json);
    }
    json!({"type": "struct", "fields": groups.concat()})
}

fn type_json(ty: &DataType, current: &Value) -> Value {
    match ty {
        DataType::Struct(fields) => merged(fields, current),
        DataType::List(element) => {
            let element = type_json(element.data_type(), &current["elementType"]);
            json!({"type": "array", "elementType": element, "containsNull": true})
        }
        DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => json!({
            "type": "map",
            "keyType": type_json(pair[0].data_type(), &current["keyType"]),
            "valueType": type_json(pair[1].data_type(), &current["valueType"]),
            "valueContainsNull": true,
        }),
        scalar => Type::of_arrow(scalar).to_string().into(),
    }
}

/// Fails with the type that Lakemark does not know.
pub(super) fn parse(text: &str) -> Result<Vec<Field>, String> {
    parse_fields(
        &serde_json::from_str(text)
            .map_err(|cause| format!("a schema that is not JSON ({cause})"))?,
    )
}

fn parse_fields(ty: &Value) -> Result<Vec<Field>, String> {
    let field = |field: &Value| {
        Ok(Field::new(field["name"].as_str().unwrap_or_default(), parse_type(&field["type"])?))
    };
    ty["fields"].as_array().into_iter().flatten().map(field).collect()
}

fn parse_type(ty: &Value) -> Result<Type, String> {
    let inner = |key: &str| parse_type(&ty[key]).map(Box::new);
    Ok(match ty.as_str().or(ty["type"].as_str()).unwrap_or_default() {
        "struct" => Type::Struct(parse_fields(ty)?),
        "array" => Type::List(inner("elementType")?),
        "map" => Type::Map(inner("keyType")?, inner("valueType")?),
        "timestamp_ntz" => Type::Timestamp,
        "void" => Type::Unknown,
        name => name.parse().map_err(|_| format!("the type {ty}"))?,
    })
}

/// Whether any column, at any depth, has a rule that writers must enforce.
pub(super) fn has_invariants(text: &str) -> bool {
    fn search(value: &Value) -> bool {
        match value {
            Value::Object(map) => {
                map.contains_key("delta.invariants")
                    || ["nullable", "containsNull", "valueContainsNull"]
                        .iter()
                        .any(|key| map.get(*key) == Some(&Value::Bool(false)))
                    || map.values().any(search)
            }
            Value::Array(items) => items.iter().any(search),
            _ => false,
        }
    }
    serde_json::from_str(text).is_ok_and(|schema: Value| search(&schema))
}
