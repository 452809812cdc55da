//! When a periodic hook runs.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use cronexpr::Crontab;

const SHORTHANDS: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];

#[derive(Clone, Debug)]
pub enum Schedule {
    Every(Duration),
    Cron(Box<Crontab>),
}

impl Schedule {
    /// The first time after `time`, if there is one.
    pub fn next_after(&self, time: SystemTime) -> Option<SystemTime> {
        match self {
            Self::Every(interval) => time.checked_add(*interval),
            Self::Cron(crontab) => {
                Some(crontab.find_next(jiff::Timestamp::try_from(time).ok()?).ok()?.timestamp().into())
            }
        }
    }
}

/// The grammar is that of OpenSandbox's server. Looking a time zone up reads a file.
impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let zoned = text.strip_prefix("CRON_TZ=").or_else(|| text.strip_prefix("TZ="));
        let (zone, rest) = zoned.and_then(|rest| rest.split_once(' ')).unwrap_or(("UTC", text));
        let rest = rest.trim();
        if let Some(interval) = rest.strip_prefix("@every ") {
            let interval = humantime::parse_duration(interval.trim()).map_err(|error| error.to_string())?;
            if interval.is_zero() || interval.subsec_nanos() > 0 {
                return Err("`@every` takes one or more whole seconds".into());
            }
            return Ok(Self::Every(interval));
        }
        let fields = SHORTHANDS.iter().find(|(name, _)| *name == rest).map_or(rest, |(_, fields)| fields);
        if fields.split_whitespace().count() != 5 {
            return Err("use cron's five fields, a shorthand such as `@hourly`, or `@every 30s`".into());
        }
        let expression = format!("{} {zone}", fields.replace('?', "*").to_uppercase());
        let crontab = cronexpr::parse_crontab(&expression).map_err(|error| error.to_string())?;
        Ok(Self::Cron(Box::new(crontab)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_its_next_time() {
        // A Wednesday.
        let now = humantime::parse_rfc3339("2025-01-15T10:20:30Z").unwrap();
        for (schedule, next) in [
            ("*/15 * * * *", "2025-01-15T10:30:00Z"),
            (" 0 9 ? * mon ", "2025-01-20T09:00:00Z"),
            ("0 0 20 * 4", "2025-01-16T00:00:00Z"),
            ("@hourly", "2025-01-15T11:00:00Z"),
            ("@weekly", "2025-01-19T00:00:00Z"),
            ("@every 1h30m", "2025-01-15T11:50:30Z"),
            ("CRON_TZ=Asia/Tokyo @daily", "2025-01-15T15:00:00Z"),
        ] {
            let found = schedule.parse::<Schedule>().unwrap().next_after(now);
            assert_eq!(found, humantime::parse_rfc3339(next).ok(), "{schedule}");
        }
    }

    #[test]
    fn other_forms_are_refused() {
        for schedule in ["", "* * * *", "* * * * * *", "61 * * * *", "@every 0s", "@every 1500ms", "@often"] {
            assert!(schedule.parse::<Schedule>().is_err(), "{schedule}");
        }
        assert!("TZ=Nowhere/Land @daily".parse::<Schedule>().is_err());
    }
}
