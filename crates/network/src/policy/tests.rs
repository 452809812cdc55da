use serde_json::{Value, json};

use super::*;

fn parse(policy: Value) -> Result<Policy, InvalidPolicy> {
    Policy::parse(&serde_json::from_value(policy).unwrap())
}

/// Each rule is an action, a target or `-`, and any ports.
fn rules(lines: &[&str]) -> Vec<NetworkRule> {
    let rule = |line: &&str| {
        let words: Vec<_> = line.split(' ').collect();
        let ports: Vec<u16> = words[2..].iter().map(|port| port.parse().unwrap()).collect();
        let ports = Some(ports).filter(|ports| !ports.is_empty());
        let target = Some(words[1]).filter(|target| *target != "-");
        serde_json::from_value(json!({ "action": words[0], "target": target, "ports": ports })).unwrap()
    };
    lines.iter().map(rule).collect()
}

fn policy(default_action: &str, lines: &[&str]) -> Policy {
    parse(json!({ "defaultAction": default_action, "egress": rules(lines) })).unwrap()
}

fn name(text: &str) -> HostName {
    HostName::parse(text).unwrap()
}

fn judge(policy: &Policy, destination: &str, names: &[&str]) -> Result<(), DenialReason> {
    policy.judge(destination.parse().unwrap(), &names.iter().copied().map(name).collect::<Vec<_>>())
}

#[test]
fn only_the_empty_policy_allows_by_default() {
    assert_eq!(parse(json!({})).unwrap().default_action, Action::Allow);
    for given in [json!({ "egress": [] }), json!({ "host_ports": [80] })] {
        assert_eq!(parse(given).unwrap().default_action, Action::Deny);
    }
}

#[test]
fn names_match_whole_labels_in_any_case() {
    let policy = policy("deny", &["deny bad.example.org", "allow *.Example.ORG.", "allow example.net"]);
    for allowed in ["a.example.org", "A.b.example.org.", "example.net", "_x.example.org"] {
        assert!(policy.allows_name(&name(allowed)), "{allowed}");
    }
    for denied in ["example.org", "bad.example.org", "badexample.org", "a.example.net", "a.example.org.test"]
    {
        assert!(!policy.allows_name(&name(denied)), "{denied}");
    }
}

#[test]
fn the_first_rule_that_matches_the_address_or_a_name_decides() {
    let lines =
        ["deny - 25", "deny 203.0.113.9", "allow a.test", "allow 198.51.100.7/24 80", "allow 2001:db8::/32"];
    let policy = policy("deny", &lines);
    for (destination, names, is_allowed) in [
        ("203.0.113.1:443", &["b.test", "a.test"][..], true),
        ("203.0.113.1:443", &["b.test"], false),
        ("203.0.113.1:443", &[], false),
        ("203.0.113.1:25", &["a.test"], false),
        ("203.0.113.9:443", &["a.test"], false),
        ("[::ffff:203.0.113.9]:443", &["a.test"], false),
        ("198.51.100.200:80", &[], true),
        ("198.51.100.200:81", &[], false),
        ("[2001:db8::1]:1", &[], true),
    ] {
        assert_eq!(judge(&policy, destination, names).is_ok(), is_allowed, "{destination} {names:?}");
    }
    let mapped = self::policy("allow", &["deny ::ffff:203.0.113.0/120", "deny b.test"]);
    assert_eq!(judge(&mapped, "203.0.113.1:80", &[]), Err(DenialReason::Policy));
    assert_eq!(judge(&mapped, "198.51.100.1:80", &["b.test"]), Err(DenialReason::Policy));
    assert_eq!(judge(&mapped, "198.51.100.1:80", &[]), Ok(()));
}

#[test]
fn no_rule_allows_a_special_address() {
    let policy = policy("allow", &["allow a.test", "allow 0.0.0.0/0", "allow ::/0"]);
    let special = "0.0.0.0 0.1.2.3 127.0.0.1 127.9.9.9 169.254.169.254 169.254.170.2 192.0.0.192 224.0.0.1 \
        255.255.255.255 100.100.100.200 168.63.129.16 [::] [::1] [::127.0.0.1] [::ffff:127.0.0.1] \
        [::ffff:169.254.169.254] [fe80::1] [febf::1] [fec0::1] [ff02::1] [fd00:ec2::254] [fd20:ce::254] \
        [64:ff9b::169.254.169.254] [2002:a9fe:a9fe::1]";
    for address in special.split(' ') {
        let verdict = judge(&policy, &format!("{address}:80"), &["a.test"]);
        assert_eq!(verdict, Err(DenialReason::Protected), "{address}");
    }
    let ordinary = "10.0.0.1 192.168.0.1 192.0.2.1 169.255.0.1 [fd12::1] [2001:db8::1] [64:ff9b::192.0.2.1]";
    for address in ordinary.split(' ') {
        assert_eq!(judge(&policy, &format!("{address}:80"), &[]), Ok(()), "{address}");
    }
}

#[test]
fn a_bad_rule_is_refused_with_its_place_and_cause() {
    let targets =
        ["*", "*.", "a.*.org", "https://a.org", "a.org:443", "a..org", "1.2.3", "10.0.0.0/33", "é.org"];
    let bad_targets = targets.map(|target| (json!({ "action": "allow", "target": target }), "is no name"));
    for (rule, cause) in bad_targets.into_iter().chain([
        (json!({ "action": "allow", "target": " " }), "needs a `target`"),
        (json!({ "action": "allow", "target": "a.org", "ports": [443] }), "cannot go with the name a.org"),
        (json!({ "action": "allow", "ports": [] }), "is empty"),
        (json!({ "action": "allow", "ports": [0] }), "1 to 65535"),
        (json!({ "action": "allow", "ports": Vec::from_iter(1..=257) }), "at most 256"),
    ]) {
        let error = parse(json!({ "egress": [rule] })).unwrap_err().to_string();
        assert!(error.contains("egress[0]: ") && error.contains(cause), "{rule}: {error}");
    }
}

#[test]
fn amending_replaces_by_target_and_keeps_the_default() {
    let old = policy("deny", &["allow a.test", "allow b.test", "allow - 80"]);
    let new = old.amended(&rules(&["deny B.test", "allow b.test", "deny - 25"])).unwrap();
    assert_eq!(new, policy("deny", &["deny b.test", "deny - 25", "allow a.test", "allow - 80"]));
    assert_eq!(Policy::parse(&new.describe()).unwrap(), new);
    let targets = ["B.test.", "", "absent.test"].map(String::from);
    assert_eq!(new.without(&targets).unwrap(), policy("deny", &["allow a.test"]));
}
