//! An Iceberg schema as a tree of fields with ids.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field as ArrowField, Fields};
use lakemark_formats::{Field, FieldNames, Type};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Iceberg's names for the types that Lakemark reads. It writes the first name of each.
const SCALARS: [(&str, Type); 12] = [
    ("boolean", Type::Boolean),
    ("int", Type::Integer),
    ("long", Type::Long),
    ("float", Type::Float),
    ("double", Type::Double),
    ("string", Type::String),
    ("binary", Type::Binary),
    ("date", Type::Date),
    ("timestamptz", Type::Timestamp),
    ("timestamp", Type::Timestamp),
    ("time", Type::String),
    ("uuid", Type::String),
];

/// A column, a nested field, or the element, key or value of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Node {
    pub(super) id: i32,
    pub(super) name: String,
    /// `struct`, `list`, `map`, or Iceberg's name for a single value.
    pub(super) kind: String,
    /// An `int` that is a byte or a short to Lakemark.
    narrow: Option<Type>,
    is_required: bool,
    doc: Option<String>,
    pub(super) children: Vec<Node>,
}

/// What a table's schema cannot say of its fields, by id. It is kept in a property.
pub(super) type Spellings = BTreeMap<i32, Spelling>;

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Spelling {
    /// Where the catalog takes only lower case.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    narrow: Option<Type>,
}

/// The fields of a struct, or `None` if the JSON is not that of one.
pub(super) fn parse(json: &Value, spellings: &Spellings) -> Option<Vec<Node>> {
    let field = |field: &Value| {
        let node = Node::parse(
            field["name"].as_str()?,
            [&field["id"], &field["type"], &field["required"]],
            spellings,
        )?;
        Some(Node { doc: field["doc"].as_str().map(str::to_owned), ..node })
    };
    json["fields"].as_array()?.iter().map(field).collect()
}

/// A struct of `nodes`. What it cannot say goes to `spellings`.
pub(super) fn to_json(nodes: &[Node], in_lower_case: bool, spellings: &mut Spellings) -> Value {
    let field = |node: &Node| {
        let name = if in_lower_case { node.name.to_lowercase() } else { node.name.clone() };
        if name != node.name {
            spellings.entry(node.id).or_default().name = Some(node.name.clone());
        }
        let ty = node.type_json(in_lower_case, spellings);
        let mut field = json!({"id": node.id, "name": name, "required": false, "type": ty});
        if let Some(doc) = &node.doc {
            field["doc"] = doc.clone().into();
        }
        field
    };
    json!({"type": "struct", "fields": nodes.iter().map(field).collect::<Vec<_>>()})
}

/// Calls `visit` with each of `nodes` and everything within it, and with its key. A field keeps its
/// id for as long as it keeps its key, which is its place and its type.
pub(super) fn each_mut(nodes: &mut [Node], parent: &str, visit: &mut impl FnMut(&str, &mut Node)) {
    for node in nodes {
        let key = format!("{parent}{:?}:{}", node.name, node.kind);
        visit(&key, node);
        each_mut(&mut node.children, &key, visit);
    }
}

/// Each of `nodes`, and everything within it.
pub(super) fn all(nodes: &[Node]) -> Vec<&Node> {
    nodes.iter().flat_map(|node| [node].into_iter().chain(all(&node.children))).collect()
}

pub(super) fn names(nodes: &[Node]) -> FieldNames {
    let mut names = FieldNames::from_iter(nodes.iter().map(|node| (node.id, node.name.clone())));
    for parent in all(nodes) {
        let name =
            |child: &Node| if parent.kind == "struct" { child.name.clone() } else { String::new() };
        names.extend(parent.children.iter().map(|child| (child.id, name(child))));
    }
    names
}

/// Gives `nodes` the comments that the same fields have in `earlier`.
pub(super) fn keep_comments(nodes: &mut [Node], earlier: &[Node]) {
    let docs: BTreeMap<_, _> = all(earlier).into_iter().map(|node| (node.id, &node.doc)).collect();
    each_mut(nodes, "", &mut |_, node| {
        node.doc = docs.get(&node.id).and_then(|doc| (*doc).clone())
    });
}

/// `fields`, from which `nodes` were made, with their ids for Parquet.
pub(super) fn labelled(fields: &Fields, nodes: &[Node]) -> Fields {
    fields.iter().zip(nodes).map(|(field, node)| node.label(field)).collect()
}

impl Node {
    /// It has no ids yet.
    pub(super) fn of(field: &ArrowField) -> Self {
        let all = |fields: &Fields| fields.iter().map(|field| Self::of(field)).collect();
        let (kind, children, narrow) = match field.data_type() {
            DataType::Struct(fields) => ("struct".to_owned(), all(fields), None),
            DataType::List(element) => ("list".to_owned(), vec![Self::of(element)], None),
            DataType::Map(entries, _) => ("map".to_owned(), Self::of(entries).children, None),
            narrow @ (DataType::Int8 | DataType::Int16) => {
                ("int".to_owned(), Vec::new(), Some(Type::of_arrow(narrow)))
            }
            scalar => (scalar_name(&Type::of_arrow(scalar)), Vec::new(), None),
        };
        Self { name: field.name().clone(), kind, children, narrow, ..Self::default() }
    }

    pub(super) fn without_children(&self) -> Self {
        let (name, kind, narrow, doc) =
            (self.name.clone(), self.kind.clone(), self.narrow.clone(), self.doc.clone());
        Self { name, kind, narrow, doc, children: Vec::new(), ..*self }
    }

    fn parse(
        name: &str,
        [id, ty, is_required]: [&Value; 3],
        spellings: &Spellings,
    ) -> Option<Self> {
        let id = id.as_i64()?.try_into().ok()?;
        let kind = ty.as_str().or(ty["type"].as_str())?.replace(' ', "");
        let part = |name: &str| {
            let [id, is_required] = ["id", "required"].map(|what| &ty[format!("{name}-{what}")]);
            Self::parse(name, [id, &ty[name], is_required], spellings)
        };
        let children = match kind.as_str() {
            "struct" => parse(ty, spellings)?,
            "list" => vec![part("element")?],
            "map" => vec![part("key")?, part("value")?],
            _ => Vec::new(),
        };
        // Another engine may have renamed or promoted the field since.
        let spelling = spellings.get(&id);
        let spelt =
            spelling.and_then(|it| it.name.as_deref()).filter(|it| it.to_lowercase() == name);
        let narrow = spelling.and_then(|it| it.narrow.clone()).filter(|_| kind == "int");
        let (name, is_required) = (spelt.unwrap_or(name).to_owned(), *is_required == true);
        Some(Self { id, name, kind, narrow, is_required, doc: None, children })
    }

    fn type_json(&self, in_lower_case: bool, spellings: &mut Spellings) -> Value {
        if self.narrow.is_some() {
            spellings.entry(self.id).or_default().narrow = self.narrow.clone();
        }
        let mut inner = |node: &Self| node.type_json(in_lower_case, spellings);
        match (self.kind.as_str(), &self.children[..]) {
            ("struct", fields) => to_json(fields, in_lower_case, spellings),
            ("list", [element]) => json!({
                "type": "list", "element-id": element.id, "element": inner(element),
                "element-required": false,
            }),
            ("map", [key, value]) => json!({
                "type": "map", "key-id": key.id, "key": inner(key),
                "value-id": value.id, "value": inner(value), "value-required": false,
            }),
            (scalar, _) => scalar.into(),
        }
    }

    /// Fails with the name of a type that Lakemark does not know.
    pub(super) fn field(&self) -> Result<Field, String> {
        Ok(Field::new(&self.name, self.ty()?))
    }

    pub(super) fn ty(&self) -> Result<Type, String> {
        let known = SCALARS.into_iter().find(|(name, _)| *name == self.kind).map(|(_, ty)| ty);
        Ok(match (self.kind.as_str(), &self.children[..]) {
            _ if let Some(ty) = self.narrow.clone().or(known) => ty,
            ("struct", fields) => {
                Type::Struct(fields.iter().map(Self::field).collect::<Result<_, _>>()?)
            }
            ("list", [element]) => Type::List(element.ty()?.into()),
            ("map", [key, value]) => Type::Map(key.ty()?.into(), value.ty()?.into()),
            (fixed, _) if fixed.starts_with("fixed[") => Type::Binary,
            (other, _) => other.parse().map_err(|_| format!("the type {other}"))?,
        })
    }

    /// What keeps Lakemark from writing this field, leaving aside those within it.
    pub(super) fn obstacle(&self) -> Option<String> {
        let is_written = self.ty().is_ok_and(|ty| {
            ty.is_nested() || self.narrow.is_some() || scalar_name(&ty) == self.kind
        });
        match (is_written, self.is_required) {
            (false, _) => Some(format!("the type {} for {:?}", self.kind, self.name)),
            (true, true) => Some(format!("the required field {:?}", self.name)),
            (true, false) => None,
        }
    }

    fn label(&self, field: &ArrowField) -> ArrowField {
        let ty = match (field.data_type(), &self.children[..]) {
            (DataType::Struct(fields), nodes) => DataType::Struct(labelled(fields, nodes)),
            (DataType::List(element), [node]) => DataType::List(node.label(element).into()),
            (DataType::Map(entries, sorted), nodes)
                if let DataType::Struct(pair) = entries.data_type() =>
            {
                let pair = DataType::Struct(labelled(pair, nodes));
                DataType::Map(entries.as_ref().clone().with_data_type(pair).into(), *sorted)
            }
            (scalar, _) => scalar.clone(),
        };
        let id = [("PARQUET:field_id".to_owned(), self.id.to_string())];
        field.clone().with_data_type(ty).with_metadata(id.into())
    }
}

fn scalar_name(ty: &Type) -> String {
    let known = SCALARS.into_iter().find(|(_, known)| known == ty);
    known.map_or_else(|| ty.to_string(), |(name, _)| name.to_owned())
}
