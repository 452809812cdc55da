//! The labels by which a client finds its sessions.

use std::collections::BTreeMap;

pub const MAX_LABELS: usize = 64;
pub const MAX_LABEL_KEY_BYTES: usize = 512;
/// Counts all keys and values of one session.
pub const MAX_LABELS_BYTES: usize = 8 << 10;

/// Values by key.
pub type Labels = BTreeMap<String, String>;

/// Says why a session cannot have these labels.
pub fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > MAX_LABELS {
        return Err(format!("a session takes at most {MAX_LABELS} labels"));
    }
    if labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_LABELS_BYTES {
        return Err(format!("a session's labels may have at most {MAX_LABELS_BYTES} bytes together"));
    }
    labels.keys().try_for_each(|key| check_key(key))
}

fn check_key(key: &str) -> Result<(), String> {
    if key.is_empty() || key.len() > MAX_LABEL_KEY_BYTES {
        return Err(format!("a label's key must have 1 to {MAX_LABEL_KEY_BYTES} bytes"));
    }
    if key.contains(|character: char| character == '=' || character.is_control()) {
        return Err(format!("the label's key {key:?} holds `=` or a control character"));
    }
    Ok(())
}

/// One `?label=` of the list of sessions: `key=value`, or `key` for any value.
#[derive(Clone, Copy, Debug)]
pub struct LabelSelector<'a> {
    key: &'a str,
    value: Option<&'a str>,
}

impl<'a> LabelSelector<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        check_key(key).map(|()| Self { key, value })
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        labels.get(self.key).is_some_and(|value| self.value.is_none_or(|wanted| value == wanted))
    }
}
