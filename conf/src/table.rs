//! Turns the table of settings into the types and the per-key code that the rest needs.

/// Each row begins with `live`, if a reload applies it, or `fixed`, if that takes a restart.
macro_rules! settings {
    (@field $type:ty) => { Option<$type> };
    (@field $type:ty, $default:expr) => { $type };
    (@value $given:expr) => { $given };
    (@value $given:expr, $default:expr) => { $given.unwrap_or_else(|| $default) };
    (@is_live live) => { true };
    (@is_live fixed) => { false };
    ($(#[doc = $doc:literal] $when:ident $key:ident: $type:ty $(= $default:expr)?, (env = $variable:literal $($argument:tt)*);)*) => {
        /// The settings in force. One without a default is an `Option`.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(#[doc = $doc] pub $key: settings!(@field $type $(, $default)?),)*
            /// The configuration files and the TLS key, or their directories. Sessions cannot see them.
            pub sources: Vec<PathBuf>,
        }

        impl Settings {
            pub const KEYS: &[&str] = &[$(stringify!($key)),*];

            /// Whether a reload applies this setting.
            pub fn is_live(key: &str) -> bool {
                [$((stringify!($key), settings!(@is_live $when))),*].contains(&(key, true))
            }

            /// The environment variable that sets `key`.
            pub fn variable(key: &str) -> Option<&'static str> {
                let variables = [$((stringify!($key), $variable)),*];
                variables.into_iter().find(|(name, _)| *name == key).map(|(_, variable)| variable)
            }

            /// The environment variable of each setting whose type is `Secret`.
            pub fn secret_variables() -> impl Iterator<Item = &'static str> {
                let types = [$(($variable, std::any::TypeId::of::<$type>())),*];
                let secret = std::any::TypeId::of::<Secret>();
                types.into_iter().filter(move |(_, id)| *id == secret).map(|(variable, _)| variable)
            }

            /// The key and value of each setting whose type is `Secret`.
            pub(crate) fn secrets(&self) -> Vec<(&'static str, &Secret)> {
                let values = [$((stringify!($key), &self.$key as &dyn std::any::Any)),*];
                values.into_iter().filter_map(|(key, value)| Some((key, value.downcast_ref()?))).collect()
            }

            /// The keys whose values differ.
            pub fn differences(&self, other: &Self) -> Vec<&'static str> {
                let compared = [$((stringify!($key), self.$key == other.$key)),*];
                compared.into_iter().filter(|(_, is_same)| !is_same).map(|(key, _)| key).collect()
            }

            /// These settings, with the live ones taken from `newer`.
            pub fn with_live_from(&self, newer: &Self) -> Self {
                Self {
                    $($key: if settings!(@is_live $when) { newer } else { self }.$key.clone(),)*
                    sources: self.sources.clone(),
                }
            }

            /// Each value as JSON, in the order of `KEYS`.
            pub(crate) fn values(&self) -> Vec<serde_json::Result<String>> {
                vec![$(serde_json::to_string(&self.$key)),*]
            }
        }

        /// The settings that one source gives.
        #[derive(Clone, Debug, Default, clap::Args)]
        pub(crate) struct Overrides {
            $(#[doc = $doc] #[arg(long, hide_env_values = true, env = $variable $($argument)*)] pub $key: Option<$type>,)*
        }

        impl Overrides {
            pub fn or(self, weaker: Self) -> Self {
                Self { $($key: self.$key.or(weaker.$key),)* }
            }

            pub fn or_defaults(self) -> Settings {
                Settings {
                    $($key: settings!(@value self.$key $(, $default)?),)*
                    sources: Vec::new(),
                }
            }

            pub fn has(&self, key: &str) -> bool {
                [$((stringify!($key), self.$key.is_some())),*].contains(&(key, true))
            }

            /// Sets `key`, which is one of `KEYS`, to the map's next value.
            pub fn read<'de, M: serde::de::MapAccess<'de>>(&mut self, key: &str, map: &mut M) -> Result<(), M::Error> {
                $(if key == stringify!($key) {
                    self.$key = map.next_value()?;
                })*
                Ok(())
            }
        }
    };
}

pub(crate) use settings;
