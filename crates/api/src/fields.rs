//! The types of fields that many requests and replies have.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

/// Environment variables by name.
pub type Variables = BTreeMap<String, String>;

/// Written in RFC 3339, in UTC, with microseconds. It is read with any offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub SystemTime);

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", humantime::format_rfc3339_micros(self.0))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(de::Error::custom)?;
        Ok(Self(SystemTime::from(time).max(UNIX_EPOCH)))
    }
}

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "format": "date-time" })
    }
}

pub fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The present time, for a `timestamp` field.
pub fn unix_milliseconds() -> u64 {
    milliseconds(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Encoding {
    /// One event for each line. Bytes that are not UTF-8 become U+FFFD.
    #[default]
    #[serde(rename = "text")]
    Text,
    /// Text as it comes, cut only between characters.
    #[serde(rename = "utf-8", alias = "utf8")]
    Utf8,
    /// The exact bytes, as they come.
    #[serde(rename = "base64")]
    Base64,
}

/// A derived schema would leave out the aliases.
impl JsonSchema for Encoding {
    fn schema_name() -> Cow<'static, str> {
        "Encoding".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "`text`, the default, gives lines. `utf-8` gives text as it comes, and `base64` the exact bytes",
            "enum": ["utf-8", "utf8", "text", "base64"],
        })
    }
}

/// The largest uid or gid. To the kernel, the next number means "no change".
pub const MAX_UNIX_ID: u32 = u32::MAX - 1;

/// For `#[schemars(transform = never_null)]` on a reply that omits each field that is `None`.
/// Without it, the schema of an `Option` allows `null`, which is right for requests.
pub fn never_null(schema: &mut Schema) {
    let variants = schema.get_mut("oneOf").and_then(Value::as_array_mut);
    variants.into_iter().flatten().filter_map(|variant| variant.try_into().ok()).for_each(never_null);

    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    for field in properties.into_iter().flat_map(|map| map.values_mut()).filter_map(Value::as_object_mut) {
        if let Some(Value::Array(values)) = field.get_mut("enum") {
            values.retain(|value| !value.is_null());
        }
        if let Some(Value::Array(types)) = field.get("type")
            && let [only, null] = &types[..]
            && null == "null"
        {
            field.insert("type".into(), only.clone());
        }
        if let Some(Value::Array(choices)) = field.get("anyOf")
            && let [Value::Object(only), null] = &choices[..]
            && null["type"] == "null"
        {
            let only = only.clone();
            field.remove("anyOf");
            field.extend(only);
        }
    }
}
