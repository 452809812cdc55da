//! Checks each default that `--help`, the example file or the manual states against the real one.

use std::fs;

use clap::{Args, Command, FromArgMatches};

use super::{Overrides, Settings};
use crate::files::Text;

fn flags() -> Command {
    Overrides::augment_args(Command::new("execd")).mut_args(|argument| argument.env(None))
}

fn help_of(key: &str) -> String {
    flags().get_arguments().find(|argument| argument.get_id() == key).unwrap().get_help().unwrap().to_string()
}

/// Whether the default is a value. Otherwise it is unset or empty, and only words can describe it.
fn has_default(key: &str) -> bool {
    let printed = Settings::default().to_yaml().unwrap();
    !printed.lines().any(|line| line == format!("{key}: null") || line == format!("{key}: []"))
}

/// `None` if the setting's flag does not take `value`.
fn is_default(key: &str, value: &str) -> Option<bool> {
    let flag = format!("--{}={value}", key.replace('_', "-"));
    let given = Overrides::from_arg_matches(&flags().try_get_matches_from(["execd", &flag]).ok()?).ok()?;
    Some(given.or_defaults() == Settings::default())
}

/// Whether `text` begins with the default, as in "1,024 each", "2 min" or "bwrap, on PATH".
fn states_default(key: &str, text: &str) -> bool {
    let text = text.replace('`', "");
    let is_number = text.starts_with(|first: char| first.is_ascii_digit());
    if !has_default(key) {
        return !is_number && !text.starts_with('/');
    }
    let text = if is_number { text.replace(',', "") } else { text };
    let words: Vec<_> = text.split_whitespace().collect();
    let mut longest_first = (1..=words.len())
        .rev()
        .filter_map(|count| is_default(key, words[..count].concat().trim_end_matches([',', ';', ':', '.'])));
    // A number must be read with its unit, but any words can be read as a path.
    if is_number { longest_first.next() == Some(true) } else { longest_first.any(|is_same| is_same) }
}

#[test]
fn a_wrong_default_is_noticed() {
    let wrong =
        [("stall_timeout", "60 min"), ("port", "80"), ("isolator", "native"), ("session_pids", "512")];
    for (key, text) in wrong {
        assert!(!states_default(key, text), "{key}: {text}");
    }
}

#[test]
fn the_help_states_the_real_defaults() {
    for key in Settings::KEYS {
        let help = help_of(key);
        match help.split_once("[default: ") {
            Some((_, text)) => assert!(states_default(key, text.trim_end_matches(']')), "{key}: {help}"),
            None => assert!(!has_default(key), "the help of {key} gives no default"),
        }
    }
}

#[test]
fn the_example_file_repeats_the_help_and_shows_the_real_defaults() {
    let example = include_str!("../../execd.example.yaml");
    for key in Settings::KEYS {
        let entry = example.split("\n\n").find(|entry| entry.contains(&format!("\n#{key}:"))).expect(key);
        let (comment, line) = entry.trim_end().rsplit_once("\n#").unwrap();
        let comment = comment.replace("\n# ", " ");
        let comment = comment.trim_start_matches("# ").trim_end_matches(" (restart)");
        let help = help_of(key);
        let help_without_default = help.split(" [default: ").next().filter(|_| has_default(key));
        assert!(comment == help || Some(comment) == help_without_default, "{comment:?} is not {help:?}");

        let given = crate::yaml::parse(&Text { path: key.into(), content: line.into() }).unwrap();
        assert!(!has_default(key) || given.or_defaults() == Settings::default(), "{line} is not the default");
    }
}

/// The settings that `text` names in backticks, by key, flag or variable, each with the text after it.
fn settings_in(text: &str) -> impl Iterator<Item = (&'static str, &str)> {
    Settings::KEYS.iter().flat_map(move |&key| {
        let names =
            [key.into(), format!("--{}", key.replace('_', "-")), Settings::variable(key).unwrap().into()];
        names
            .into_iter()
            .filter_map(move |name: String| Some((key, text.split_once(&format!("`{name}`"))?.1)))
    })
}

/// The defaults in a table's row. They are in the "Default" column, or follow a setting's name as in
/// "`stall_timeout` (60 s)" and "`max_terminals`, 1024 by default".
fn defaults_in(row: &str, default_column: Option<usize>) -> Vec<(&'static str, &str)> {
    let cells: Vec<_> = row.split('|').map(str::trim).collect();
    let in_column = default_column.into_iter().flat_map(|column| {
        let default = cells[column];
        settings_in(cells[1]).map(move |(key, _)| (key, default))
    });
    let after_name = settings_in(row).filter_map(|(key, after)| {
        let in_brackets = || Some(after.strip_prefix(" (")?.split_once(')')?.0);
        let by_default =
            || after.trim_start_matches([',', ' ', '|']).split_once(" by default").map(|split| split.0);
        let text = in_brackets().or_else(by_default)?;
        text.starts_with(|first: char| first.is_ascii_digit()).then_some((key, text))
    });
    in_column.chain(after_name).collect()
}

#[test]
fn the_tables_of_the_manual_state_the_real_defaults() {
    let mut checked = 0;
    let mut wrong = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap() {
        let path = entry.unwrap().path();
        // That page also gives the defaults of OpenSandbox's daemon.
        if path.ends_with("migrating.md") || path.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let page = fs::read_to_string(&path).unwrap();
        for table in page.split("\n\n").filter(|paragraph| paragraph.starts_with('|')) {
            let default_column =
                table.lines().next().unwrap().split('|').position(|cell| cell.trim() == "Default");
            for (key, text) in table.lines().flat_map(|row| defaults_in(row, default_column)) {
                checked += 1;
                if !states_default(key, text) {
                    wrong.push(format!("{}: the default of {key} is not {text:?}", path.display()));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(checked >= 20, "only {checked} defaults were found in the manual");
}
