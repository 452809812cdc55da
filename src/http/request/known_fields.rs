//! Finds the fields of a JSON body that its type does not have.
//!
//! It reads the type's schema, which also gives the names to suggest. Watching the deserializer, as
//! `serde_ignored` does, would miss all that lies in a flattened struct or an untagged enum.

use std::any::TypeId;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{PoisonError, RwLock};

use schemars::{JsonSchema, SchemaGenerator};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::ignored::{IgnoredFields, MAX_NAME_BYTES, tail};

/// Each type's shapes are made on first use, and never freed.
static SHAPES: RwLock<BTreeMap<TypeId, &'static [Shape]>> = RwLock::new(BTreeMap::new());

/// What may lie at one place in a body. The numbers are indices of other shapes, since types can recurse.
#[derive(Default)]
struct Shape {
    /// The fields of a struct, and the shape of each.
    names: Vec<String>,
    fields: Vec<Option<usize>>,
    /// False for a map, and for a struct that refuses unknown fields.
    ignores_others: bool,
    /// The values of a map.
    values: Option<usize>,
    items: Option<usize>,
}

/// Notes each field of `json` that a `T` would ignore. It stops at a syntax error.
pub fn note_unknown<T: JsonSchema + 'static>(json: &[u8], ignored: &IgnoredFields) {
    let shapes = shapes_of::<T>();
    let walk = Walk { shapes, shape: shapes.first(), place: &Place::Top, ignored };
    let _ = walk.deserialize(&mut serde_json::Deserializer::from_slice(json));
}

/// The first is that of the whole body.
fn shapes_of<T: JsonSchema + 'static>() -> &'static [Shape] {
    let id = TypeId::of::<T>();
    if let Some(shapes) = SHAPES.read().unwrap_or_else(PoisonError::into_inner).get(&id) {
        return shapes;
    }
    let root = SchemaGenerator::default().into_root_schema_for::<T>().to_value();
    let mut builder = Builder { root: &root, shapes: Vec::new(), built: HashMap::new() };
    builder.add(vec![&root]);
    SHAPES.write().unwrap_or_else(PoisonError::into_inner).entry(id).or_insert_with(|| builder.shapes.leak())
}

struct Builder<'a> {
    root: &'a Value,
    shapes: Vec<Shape>,
    /// By the addresses of the schemas.
    built: HashMap<Vec<*const Value>, usize>,
}

impl<'a> Builder<'a> {
    /// Adds the shape of a value that may match any of `schemas`. `None` if it holds nothing to look at.
    fn add(&mut self, schemas: Vec<&'a Value>) -> Option<usize> {
        let mut parts = Vec::new();
        schemas.iter().for_each(|schema| self.expand(schema, &mut parts));
        let all =
            |keyword: &str| parts.iter().filter_map(|part| part.get(keyword)).collect::<Vec<&'a Value>>();
        let properties = all("properties");
        let others = all("additionalProperties");
        let items = all("items");
        if properties.is_empty() && others.is_empty() && items.is_empty() {
            return None;
        }
        let key: Vec<_> = schemas.into_iter().map(std::ptr::from_ref).collect();
        if let Some(index) = self.built.get(&key) {
            return Some(*index);
        }
        let index = self.shapes.len();
        self.built.insert(key, index);
        self.shapes.push(Shape::default());

        let mut fields = BTreeMap::<&String, Vec<&Value>>::new();
        for (name, schema) in properties.iter().copied().filter_map(Value::as_object).flatten() {
            fields.entry(name).or_default().push(schema);
        }
        let shape = Shape {
            ignores_others: !properties.is_empty() && others.is_empty(),
            names: fields.keys().copied().cloned().collect(),
            fields: fields.into_values().map(|schemas| self.add(schemas)).collect(),
            values: self.add(others),
            items: self.add(items),
        };
        self.shapes[index] = shape;
        Some(index)
    }

    /// Collects `schema`, with all that it refers to or is composed of.
    fn expand(&self, schema: &'a Value, parts: &mut Vec<&'a Value>) {
        parts.push(schema);
        let target = schema["$ref"].as_str().and_then(|name| self.root.pointer(name.strip_prefix('#')?));
        let members =
            ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        target.into_iter().chain(members.flatten()).for_each(|schema| self.expand(schema, parts));
    }
}

/// Where a value lies in the body.
enum Place<'a> {
    Top,
    Field(&'a Place<'a>, &'a str),
    Item(&'a Place<'a>, usize),
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // No more of a key can be shown, and a key can be as long as the body.
        let max_bytes = 2 * MAX_NAME_BYTES;
        match self {
            Self::Top => Ok(()),
            Self::Field(Self::Top, name) => formatter.write_str(tail(name, max_bytes)),
            Self::Field(parent, name) => write!(formatter, "{parent}.{}", tail(name, max_bytes)),
            Self::Item(parent, index) => write!(formatter, "{parent}[{index}]"),
        }
    }
}

/// Reads one value, and keeps none of it.
#[derive(Clone, Copy)]
struct Walk<'a> {
    shapes: &'static [Shape],
    shape: Option<&'static Shape>,
    place: &'a Place<'a>,
    ignored: &'a IgnoredFields,
}

impl<'a> Walk<'a> {
    fn descend(self, shape: Option<usize>, place: &'a Place<'a>) -> Self {
        Self { shape: shape.map(|index| &self.shapes[index]), place, ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.shape {
            Some(_) => deserializer.deserialize_any(self),
            None => IgnoredAny::deserialize(deserializer).map(drop),
        }
    }
}

macro_rules! accept_scalars {
    ($($method:ident($($scalar:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    accept_scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let shape = self.shape.and_then(|shape| shape.items);
        let mut index = 0;
        while items.next_element_seed(self.descend(shape, &Place::Item(self.place, index)))?.is_some() {
            index += 1;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let shape = self.shape.expect("a value without a shape is skipped");
        while let Some(name) = entries.next_key::<String>()? {
            let place = Place::Field(self.place, &name);
            let known = shape.names.binary_search(&name);
            if known.is_err() && shape.ignores_others {
                // `null` means omitted, so nothing is lost by ignoring it.
                if entries.next_value::<Option<IgnoredAny>>()?.is_some() {
                    self.ignored.note_field(&name, &shape.names, || place.to_string());
                }
                continue;
            }
            let inner = known.map_or(shape.values, |index| shape.fields[index]);
            entries.next_value_seed(self.descend(inner, &place))?;
        }
        Ok(())
    }
}
