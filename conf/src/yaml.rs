//! Our YAML file: reading it, and writing the settings in its form.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};

use crate::files::{ConfigError, Text};
use crate::settings::{DEFAULT_SQL_URL, Overrides, Settings};

pub(crate) fn parse(file: &Text) -> Result<Overrides, ConfigError> {
    serde_yaml::Deserializer::from_str(&file.content).deserialize_any(Document).map_err(|error| {
        let message = error.to_string();
        let Some(place) = error.location() else { return file.error(None, message) };
        let suffix = format!(" at line {} column {}", place.line(), place.column());
        file.error(Some(place.line()), message.replacen(&suffix, "", 1))
    })
}

struct Document;

impl<'de> Visitor<'de> for Document {
    type Value = Overrides;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("lines of the form `key: value`")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Overrides, M::Error> {
        let mut overrides = Overrides::default();
        let mut seen = Vec::new();
        while let Some(key) = map.next_key_seed(Key { seen: &seen })? {
            overrides.read(key, &mut map)?;
            seen.push(key);
        }
        Ok(overrides)
    }

    fn visit_unit<E>(self) -> Result<Overrides, E> {
        Ok(Overrides::default())
    }

    fn visit_none<E>(self) -> Result<Overrides, E> {
        Ok(Overrides::default())
    }

    // The default would quote the text, which may be `access_token=…`.
    fn visit_str<E: de::Error>(self, _: &str) -> Result<Overrides, E> {
        Err(E::invalid_type(de::Unexpected::Other("plain text"), &self))
    }
}

/// A key is checked while it is being read, because that gives an error the key's own line.
struct Key<'a> {
    seen: &'a [&'static str],
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = &'static str;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<&'static str, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = &'static str;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the name of a setting")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<&'static str, E> {
        match Settings::KEYS.iter().find(|key| **key == name) {
            Some(key) if self.seen.contains(key) => Err(E::custom(format!("{key}: it is given twice"))),
            Some(key) => Ok(key),
            None => Err(E::custom(format!(
                "unknown field `{:.64}`; {}",
                name.escape_debug().to_string(),
                hint(name)
            ))),
        }
    }
}

fn hint(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    let scored = Settings::KEYS.iter().map(|key| (strsim::jaro(key, &name), key));
    match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((similarity, key)) if similarity > 0.8 => format!("did you mean `{key}`?"),
        _ => "`execd --print-config` lists them all".into(),
    }
}

impl Settings {
    /// Every setting, with secrets hidden. Each value is JSON, which is also YAML.
    pub fn to_yaml(&self) -> serde_json::Result<String> {
        let line = |(key, value): (&&str, serde_json::Result<String>)| {
            let is_public = *key == "sql_url" && self.sql_url.expose() == Some(DEFAULT_SQL_URL);
            Ok(format!("{key}: {}\n", if is_public { format!("{DEFAULT_SQL_URL:?}") } else { value? }))
        };
        Self::KEYS.iter().zip(self.values()).map(line).collect()
    }
}
