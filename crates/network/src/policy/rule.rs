//! One rule of a policy.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use execd_api::network::{Action, MAX_RULE_PORTS, NetworkRule};
use ipnet::{IpNet, Ipv4Net};

use crate::name::HostName;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Every address. Such a rule has ports.
    Any,
    Name(HostName),
    /// `*.name`, which leaves out the name itself.
    Below(HostName),
    Range(IpNet),
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        let target = match (range, text.strip_prefix("*.")) {
            _ if text.is_empty() => Some(Self::Any),
            (Some(range), _) => Some(Self::Range(canonical(range))),
            (None, Some(domain)) => HostName::parse(domain).map(Self::Below),
            (None, None) => HostName::parse(text).map(Self::Name),
        };
        target.ok_or_else(|| {
            let shown: String = text.chars().take(300).collect();
            format!(
                "the target {shown:?} is no name, `*.name`, address or CIDR range; write it in ASCII, \
                 with no scheme, port or path"
            )
        })
    }
}

/// Destinations are compared as IPv4 where they can be, so `::ffff:a.b.c.d` must be too.
fn canonical(range: IpNet) -> IpNet {
    match (range, range.addr().to_canonical()) {
        (IpNet::V6(mapped), IpAddr::V4(address)) if mapped.prefix_len() >= 96 => {
            Ipv4Net::new_assert(address, mapped.prefix_len() - 96).trunc().into()
        }
        _ => range.trunc(),
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any => Ok(()),
            Self::Name(name) => write!(formatter, "{name}"),
            Self::Below(domain) => write!(formatter, "*.{domain}"),
            Self::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                write!(formatter, "{}", range.addr())
            }
            Self::Range(range) => write!(formatter, "{range}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub action: Action,
    pub target: Target,
    /// Empty for all ports.
    ports: BTreeSet<u16>,
}

impl Rule {
    pub fn parse(rule: &NetworkRule) -> Result<Self, String> {
        let target = Target::parse(rule.target.as_deref().unwrap_or_default())?;
        let ports = match (&target, rule.ports.as_deref()) {
            (Target::Any, None) => return Err("a rule needs a `target` or `ports`".into()),
            (Target::Name(_) | Target::Below(_), Some(_)) => {
                return Err(format!("`ports` cannot go with the name {target}"));
            }
            (_, Some([])) => return Err("`ports` is empty; leave it out to mean all ports".into()),
            (_, ports) => parse_ports("ports", ports.unwrap_or_default(), MAX_RULE_PORTS)?,
        };
        Ok(Self { action: rule.action, target, ports })
    }

    pub fn describe(&self) -> NetworkRule {
        NetworkRule {
            action: self.action,
            target: (self.target != Target::Any).then(|| self.target.to_string()),
            ports: (!self.ports.is_empty()).then(|| self.ports.iter().copied().collect()),
        }
    }

    /// A new rule replaces those with its key. Rules with no target differ by their ports.
    pub fn key(&self) -> (&Target, Option<&BTreeSet<u16>>) {
        (&self.target, (self.target == Target::Any).then_some(&self.ports))
    }

    pub fn matches_name(&self, name: &HostName) -> bool {
        match &self.target {
            Target::Name(own) => name == own,
            Target::Below(domain) => name.is_below(domain),
            Target::Any | Target::Range(_) => false,
        }
    }

    pub fn matches_address(&self, destination: SocketAddr) -> bool {
        let has_address = match &self.target {
            Target::Any => true,
            Target::Range(range) => range.contains(&destination.ip().to_canonical()),
            Target::Name(_) | Target::Below(_) => false,
        };
        has_address && (self.ports.is_empty() || self.ports.contains(&destination.port()))
    }
}

pub fn parse_ports(field: &str, ports: &[u16], limit: usize) -> Result<BTreeSet<u16>, String> {
    if ports.len() > limit {
        return Err(format!("`{field}` takes at most {limit} ports"));
    }
    if ports.contains(&0) {
        return Err(format!("`{field}` takes ports from 1 to 65535"));
    }
    Ok(ports.iter().copied().collect())
}
