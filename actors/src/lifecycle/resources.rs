//! Reads `resourceLimits`, whose values are Kubernetes quantities.

use std::collections::BTreeMap;

use execd_api::isolated::LimitsRequest;

const SUFFIXES: [(&str, f64); 12] = [
    ("", 1.0),
    ("m", 1e-3),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
];

#[derive(Debug, Default)]
pub struct Resources {
    pub limits: LimitsRequest,
    /// The cap on the sandbox's layers.
    pub disk_bytes: Option<u64>,
}

impl Resources {
    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "none is negative; they saturate"
    )]
    pub fn parse(given: &BTreeMap<String, String>) -> Result<Self, String> {
        let mut resources = Self::default();
        for (name, text) in given {
            let amount = quantity(text).ok_or_else(|| {
                format!("resourceLimits.{name}: {text:?} is no quantity such as \"2\", \"500m\" or \"2Gi\"")
            })?;
            let whole = amount.ceil() as u64;
            match name.as_str() {
                "cpu" => resources.limits.cpus = Some(amount),
                "memory" => resources.limits.memory_bytes = Some(whole),
                "pids" => resources.limits.pids = Some(whole.try_into().unwrap_or(u32::MAX)),
                "disk" | "storage" | "ephemeral-storage" => {
                    resources.disk_bytes = Some(whole).filter(|bytes| *bytes > 0);
                }
                _ if whole == 0 => {}
                _ => {
                    return Err(format!(
                        "resourceLimits.{name} is not supported; there are cpu, memory, pids and disk"
                    ));
                }
            }
        }
        Ok(resources)
    }
}

fn quantity(text: &str) -> Option<f64> {
    let text = text.trim();
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let (_, factor) = SUFFIXES.iter().find(|(name, _)| *name == suffix)?;
    let amount = number.parse::<f64>().ok()? * factor;
    (amount.is_finite() && amount >= 0.0).then_some(amount)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_reads_them() {
        for (text, amount) in
            [("1", 1.0), ("0.5", 0.5), ("500m", 0.5), ("2Gi", 2_147_483_648.0), ("12e6", 12e6)]
        {
            assert_eq!(quantity(text), Some(amount), "{text}");
        }
        for text in ["", "Gi", "-1", "2GB", "two", "inf", "NaN", "1 Gi", "1e999"] {
            assert_eq!(quantity(text), None, "{text}");
        }
    }
}
