//! Turns the records of `probe.c` into JSON lines.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, SystemTime};

use rustix::thread::CapabilitySet;
use serde::Serialize;

pub const SESSION_ID_BYTES: usize = 36;

#[derive(Serialize)]
pub struct Line<'a> {
    ts: String,
    event: &'static str,
    sandbox_id: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    session_id: Cow<'a, str>,
    pid: u32,
    comm: Cow<'a, str>,
    #[serde(flatten)]
    detail: Detail<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Detail<'a> {
    Exec {
        filename: Cow<'a, str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        ppid: Option<u32>,
    },
    Connect {
        dst_ip: IpAddr,
        dst_port: u16,
        proto: &'static str,
    },
    Privilege {
        old_uid: u32,
        old_gid: u32,
        old_euid: u32,
        old_egid: u32,
        new_uid: u32,
        new_gid: u32,
        new_euid: u32,
        new_egid: u32,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        cap_added: Vec<String>,
    },
}

impl<'a> Line<'a> {
    /// Reads the fields in the order of the C structs. `None` if the record is malformed.
    pub fn decode(record: &'a [u8], sandbox_id: &'a str, booted: SystemTime) -> Option<Self> {
        let mut fields = Fields(record);
        let time = booted + Duration::from_nanos(fields.u64()?);
        let kind = fields.u32()?;
        let pid = fields.u32()?;
        let comm = text(fields.bytes::<16>()?);
        let session_id = text(fields.bytes::<SESSION_ID_BYTES>()?);
        let ppid = Some(fields.u32()?).filter(|ppid| *ppid != 0);
        let (event, detail) = match kind {
            0 => ("exec", Detail::Exec { filename: text(fields.0), ppid }),
            1 => ("connect", fields.connect()?),
            2 => ("privilege", fields.privilege()?),
            _ => return None,
        };
        let ts = humantime::format_rfc3339_micros(time).to_string();
        Some(Self { ts, event, sandbox_id, session_id, pid, comm, detail })
    }
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes<const N: usize>(&mut self) -> Option<&'a [u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(field)
    }

    fn u32(&mut self) -> Option<u32> {
        self.bytes().copied().map(u32::from_ne_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.bytes().copied().map(u64::from_ne_bytes)
    }

    fn connect(&mut self) -> Option<Detail<'a>> {
        Some(Detail::Connect {
            dst_ip: Ipv6Addr::from(*self.bytes::<16>()?).to_canonical(),
            dst_port: u16::from_be_bytes(*self.bytes()?),
            proto: "tcp",
        })
    }

    fn privilege(&mut self) -> Option<Detail<'a>> {
        Some(Detail::Privilege {
            old_uid: self.u32()?,
            old_gid: self.u32()?,
            old_euid: self.u32()?,
            old_egid: self.u32()?,
            new_uid: self.u32()?,
            new_gid: self.u32()?,
            new_euid: self.u32()?,
            new_egid: self.u32()?,
            cap_added: capability_names(self.u64()?),
        })
    }
}

fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default())
}

/// A capability that is newer than this build goes by its number.
fn capability_names(set: u64) -> Vec<String> {
    let name = |bit: u32| match CapabilitySet::from_bits_retain(1 << bit).iter_names().next() {
        Some((name, _)) => format!("CAP_{name}"),
        None => format!("CAP_{bit}"),
    };
    (0..u64::BITS).filter(|bit| set & (1 << bit) != 0).map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capabilities_have_the_kernels_names() {
        let names = capability_names(1 | 1 << 21 | 1 << 40 | 1 << 63);
        assert_eq!(names, ["CAP_CHOWN", "CAP_SYS_ADMIN", "CAP_CHECKPOINT_RESTORE", "CAP_63"]);
    }
}
