//! `--check-config`, `--print-config`, the example files, and the form of the log.

use std::fs;

use serde_json::Value;

use crate::support::{Builder, Daemon, eventually};

/// Whether it succeeded, its standard output and its standard error.
fn outcome(builder: Builder) -> (bool, String, String) {
    let output = builder.command().output().unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn with_file(flag: &str, text: &str) -> Builder {
    let builder = Daemon::builder().args([flag, "{dir}/file"]);
    fs::write(builder.path("file"), text).unwrap();
    builder
}

#[test]
fn an_error_names_the_file_line_and_key() {
    let yaml = [
        ("port: 1\n\npool_sise: 2\n", "line 3: unknown field `pool_sise`; did you mean `pool_size`?"),
        ("# note\nretain: soon\n", "line 2: retain: `soon` is not a duration"),
        ("\r\nmax_sessions: -1\r\n", "line 2: max_sessions: invalid type"),
        ("retain: 1\nport: 1\nretain: 2\n", "line 3: retain: it is given twice"),
        (
            "# tenant_roots: [/a]\ntenant_roots:\n  - data\n",
            "line 2: tenant_roots: \"data\" is not an absolute",
        ),
        ("\n\nsession_pids: 1\n", "line 3: session_pids: a pids limit"),
        ("hardening: true\nkeep_capabilities: [CAP_ALL]\n", "line 2: keep_capabilities: \"CAP_ALL\" is not"),
        ("\notlp_endpoint: grpc://127.0.0.1\n", "line 2: otlp_endpoint: it is not a URL"),
        ("\ntls_cert_file: /a\n", "line 2: tls_cert_file: it needs tls_key_file"),
        ("\naccess_token: |\n  hunter2\n", "line 2: access_token: no header can carry"),
        ("access_token=hunter2\n", "line 1: invalid type: plain text"),
        ("port: 1\n\tretain: 2\n", "line 2: found a tab"),
    ];
    let toml = [
        ("\n[landlock]\nenabled = 3\n", "line 3: landlock.enabled: invalid type"),
        ("\nallowed_writable = [\"data\"]\n", "line 2: allowed_writable: \"data\" is not"),
    ];
    let cases =
        yaml.map(|case| ("--config", case)).into_iter().chain(toml.map(|case| ("--isolation-config", case)));
    for (flag, (text, expected)) in cases {
        let builder = with_file(flag, text);
        let (is_valid, _, error) = outcome(builder.clone().args(["--check-config"]));
        let expected = format!("execd: {}, {expected}", builder.path("file").display());
        assert!(!is_valid && error.starts_with(&expected), "{error:?} is not {expected:?}");
        assert!(error.lines().count() == 1 && !error.contains("hunter2"), "{error}");
        assert_eq!(outcome(builder), (false, String::new(), error), "the start fails in the same way");
    }
    // A file that a flag overrides is not to blame.
    let overridden = with_file("--check-config", "session_pids: 9\n").args(["--session-pids=1"]);
    assert!(outcome(overridden).2.starts_with("execd: session_pids: "));
}

#[test]
fn checking_starts_nothing() {
    for text in ["", "# only a comment\n", "---\n", "log_file: log\n", "{\"pool_size\": 2}"] {
        let builder = with_file("--check-config", text);
        assert_eq!(
            outcome(builder.clone()),
            (true, "the settings are valid\n".into(), String::new()),
            "{text}"
        );
        assert!(!builder.path("state").exists() && !builder.path("log").exists());
    }
}

#[test]
fn printing_merges_the_sources_and_hides_secrets() {
    let text = "max_sessions: 7\nmax_commands: 7\nretain: 90\nsql_url: mysql://a:hunter2@127.0.0.1/d\n\
                jupyter_token: hunter2\nmetrics_token: hunter2\notlp_headers: a=hunter2\n";
    let builder = with_file("--print-config", text).env("EXECD_ACCESS_TOKEN", "hunter2");
    let (is_valid, printed, warnings) = outcome(builder.args(["--max-commands=8"]));
    assert!(
        is_valid && !printed.contains("hunter2") && warnings.contains("holds a secret"),
        "{printed}{warnings}"
    );
    for line in ["max_sessions: 7", "max_commands: 8", "retain: \"1m 30s\"", "access_token: \"<hidden>\""] {
        assert!(printed.lines().any(|found| found == line), "no {line} in {printed}");
    }
    // The placeholder must not become a token that everyone knows.
    assert!(outcome(with_file("--check-config", &printed)).2.contains("access_token: this is what"));
}

#[test]
fn what_is_printed_reads_back_the_same() {
    let builder =
        with_file("--print-config", "tenant_roots: ['/a: #\"é\\']\ncommit_wait: 1500ms\nsession_cpus: 0.5\n");
    let (_, printed, _) = outcome(builder.clone());
    assert!(printed.contains(r#"["/a: #\"é\\"]"#), "{printed}");
    fs::write(builder.path("file"), &printed).unwrap();
    assert_eq!(outcome(builder), (true, printed, String::new()));
}

#[test]
fn every_example_is_valid() {
    let conf = concat!(env!("CARGO_MANIFEST_DIR"), "/conf");
    let all = fs::read_to_string(format!("{conf}/execd.example.yaml")).unwrap();
    let uncommented =
        all.lines().filter(|line| !line.starts_with("# ")).map(|line| line.trim_start_matches('#'));
    let mut texts = vec![uncommented.collect::<Vec<_>>().join("\n")];
    for key in execd_conf::Settings::KEYS {
        assert!(texts[0].contains(&format!("\n{key}:")), "{key} is missing");
        let is_marked =
            all.split("\n\n").any(|entry| entry.contains(&format!("#{key}:")) && entry.contains("(restart)"));
        assert_eq!(is_marked, !execd_conf::Settings::is_live(key), "whether {key} needs a restart");
    }
    texts.extend(
        ["laptop", "shared-host"].map(|name| fs::read_to_string(format!("{conf}/{name}.yaml")).unwrap()),
    );
    for text in texts {
        // The check reads these files, which this host lacks.
        let text = text.replace("\ntls_cert_file:", "\n#").replace("\ntls_key_file:", "\n#");
        let (is_valid, _, error) = outcome(with_file("--check-config", &text));
        assert!(is_valid, "{error}");
    }
}

#[test]
fn the_log_is_json_and_users_text_stays_inside_a_field() {
    let builder = Daemon::builder().env("EXECD_LOG_FORMAT", "").env("EXECD_LOG_FILE", "{dir}/log");
    fs::write(builder.path("log"), "{\"message\": \"from before\"}\n").unwrap();
    let mut daemon = builder.args(["--log-level=debug"]).spawn();
    let record = |daemon: &Daemon, message: &str| {
        let log = fs::read_to_string(daemon.path("log")).unwrap();
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let records: Vec<Value> = whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        records.into_iter().find(|record| record["message"] == message)
    };
    eventually("it listens", || record(&daemon, "listening").is_some());
    let listening = record(&daemon, "listening").unwrap();
    assert!(listening["level"] == "INFO" && listening["timestamp"].as_str().unwrap().ends_with('Z'));
    daemon.address = listening["address"].as_str().unwrap().into();

    let session = daemon.session_on(&daemon.path("a\"}\n{\"message\":\"forged\"}"));
    session.delete("").json(200);
    daemon.signal(rustix::process::Signal::TERM);
    assert!(record(&daemon, "session created").unwrap()["workspace"].as_str().unwrap().contains("forged"));
    assert!(record(&daemon, "forged").is_none() && record(&daemon, "from before").is_some());
    assert_eq!(daemon.log(), "");
}
