//! Collects the fields and query parameters of a request that its route does not know, and names them in
//! a header of the reply.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use execd_api::IGNORED_FIELDS_HEADER;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use warp::Filter;

/// These two keep the header under 3 KiB. nginx allows 4 KiB for all of a reply's headers.
const MAX_NAMES: usize = 16;
pub(super) const MAX_NAME_BYTES: usize = 96;
/// Bounds the work on a request that repeats one unknown field.
const MAX_NOTES: usize = 4096;
const MIN_SIMILARITY: f64 = 0.8;
const ELLIPSIS: &str = "...";
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.').remove(b'/').remove(b'[').remove(b']');

/// Its clones share one list.
#[derive(Clone, Default)]
pub struct IgnoredFields(Arc<Mutex<Notes>>);

#[derive(Default)]
struct Notes {
    entries: Vec<String>,
    /// With repeats.
    count: usize,
    is_incomplete: bool,
}

/// The list of the request that is being answered.
pub fn ignored_fields() -> impl Filter<Extract = (IgnoredFields,), Error = Infallible> + Clone {
    warp::ext::optional::<IgnoredFields>().map(Option::<IgnoredFields>::unwrap_or_default)
}

impl IgnoredFields {
    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes the field `name`, whose object has the fields `known`. `path` gives its place in the body.
    pub(super) fn note_field(&self, name: &str, known: &[String], path: impl FnOnce() -> String) {
        self.note(name, known, || escape(&path()));
    }

    /// Notes each parameter of `query` that is not `known`.
    pub fn note_query(&self, query: &str, known: &[String]) {
        for (name, _) in form_urlencoded::parse(query.as_bytes()) {
            if !known.iter().any(|known| *known == name) {
                self.note(&name, known, || format!("?{}", escape(&name)));
            }
        }
    }

    fn note(&self, name: &str, known: &[String], describe: impl FnOnce() -> String) {
        let mut notes = self.notes();
        notes.count += 1;
        notes.is_incomplete |= notes.count > MAX_NOTES;
        if notes.is_incomplete {
            return;
        }
        let mut entry = describe();
        if let Some(meant) = probably_meant(name, known) {
            entry += &format!(" (did you mean {meant}?)");
        }
        if notes.entries.contains(&entry) {
            return;
        }
        if notes.entries.len() == MAX_NAMES {
            notes.is_incomplete = true;
        } else {
            notes.entries.push(entry);
        }
    }

    /// Adds the header, unless nothing was ignored.
    pub fn write_header(&self, headers: &mut HeaderMap) {
        let notes = self.notes();
        if notes.entries.is_empty() {
            return;
        }
        let mut text = notes.entries.join(", ");
        if notes.is_incomplete {
            text = format!("{text}, {ELLIPSIS}");
        }
        let value = HeaderValue::try_from(text).expect("a client's text is percent-encoded");
        headers.insert(IGNORED_FIELDS_HEADER, value);
    }
}

/// The last `max_bytes` of `text`, or a little less.
pub(super) fn tail(text: &str, max_bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(max_bytes))..]
}

/// Percent-encodes `path`. A long one loses its start, since the field's own name comes last.
fn escape(path: &str) -> String {
    if path.is_empty() {
        return "\"\"".into();
    }
    let mut kept = tail(path, MAX_NAME_BYTES);
    loop {
        let escaped = utf8_percent_encode(kept, ESCAPED).to_string();
        if escaped.len() <= MAX_NAME_BYTES {
            return if kept.len() == path.len() { escaped } else { format!("{ELLIPSIS}{escaped}") };
        }
        kept = tail(kept, kept.len() - (escaped.len() - MAX_NAME_BYTES).div_ceil(3));
    }
}

fn probably_meant<'a>(name: &str, known: &'a [String]) -> Option<&'a String> {
    if name.len() > MAX_NAME_BYTES {
        return None;
    }
    // `shareNet` and `share-net` then equal `share_net`.
    let normalize = |name: &str| name.replace(['_', '-'], "").to_ascii_lowercase();
    let name = normalize(name);
    let scored = known.iter().map(|field| (strsim::jaro_winkler(&name, &normalize(field)), field));
    let (similarity, field) = scored.max_by(|one, other| one.0.total_cmp(&other.0))?;
    (similarity > MIN_SIMILARITY).then_some(field)
}
