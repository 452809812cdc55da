//! Loads and attaches `probe.c`, and tells it which sandbox is which session.

use std::error::Error;
use std::fmt::Display;
use std::io;
use std::sync::OnceLock;

use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use execd_sys::IoContext;
use parking_lot::Mutex;
use rustix::thread::{CapabilitySet, capabilities};

use crate::Config;
use crate::record::SESSION_ID_BYTES;

/// Each kind of event, and its tracepoints in an order that is safe to stop half way through.
const KINDS: [(&str, &[&str]); 3] = [
    ("exec", &["sched_process_exec"]),
    ("connect", &["inet_sock_set_state"]),
    ("privilege", &["sched_process_exit", "task_newtask", "sys_exit"]),
];
const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";
const MAX_THREADS: u32 = 32_768;
const MAX_LABELS: u32 = 65_536;

/// Session ids, by the pid of their init.
pub type Labels = HashMap<MapData, u32, [u8; SESSION_ID_BYTES]>;
static LABELS: OnceLock<Mutex<Labels>> = OnceLock::new();

/// The loaded eBPF programs. Dropping this detaches them.
pub struct Probe {
    programs: Ebpf,
    losses: Array<MapData, u64>,
    pub records: RingBuf<MapData>,
}

impl Probe {
    /// Adds a message to `gaps` for each way in which the audit is degraded.
    pub fn attach(config: &Config, gaps: &mut Vec<String>) -> io::Result<(Self, Labels)> {
        for name in config.observe.iter().filter(|name| KINDS.iter().all(|(kind, _)| kind != name)) {
            gaps.push(format!("audit_observe names {name:?}, which is not exec, connect or privilege"));
        }
        let wanted = |kind: &str| config.observe.is_empty() || config.observe.iter().any(|name| name == kind);
        check_prerequisites()?;
        // A session's label outlives its slot by a moment.
        let labels = config.max_sessions.saturating_add(8).saturating_mul(2).try_into().unwrap_or(MAX_LABELS);
        let loaded = EbpfLoader::new()
            .map_max_entries("sessions", labels.min(MAX_LABELS))
            .map_max_entries("threads", if wanted("privilege") { MAX_THREADS } else { 1 })
            .load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probe.o")));
        // Parsing the kernel's BTF takes tens of megabytes.
        execd_sys::process::raw::release_freed_memory();
        let mut programs = loaded.map_err(explain).context("load the probe")?;
        let labels = take_map(&mut programs, "sessions")?;
        let losses = take_map(&mut programs, "losses")?;
        let records = take_map(&mut programs, "records")?;
        let mut probe = Self { programs, losses, records };

        let located = probe.load("locate")?.test_run(RawTracePointRunOptions::default());
        let cgroup_depth = located.map_err(explain).context("find the daemon's cgroup")?.return_value;
        let mut observing = false;
        for (kind, tracepoints) in KINDS.into_iter().filter(|(kind, _)| wanted(kind)) {
            match tracepoints.iter().try_for_each(|tracepoint| probe.hook(tracepoint)) {
                Ok(()) => observing = true,
                Err(error) => gaps.push(format!("{kind} events are missing: {error}")),
            }
        }
        if !observing {
            return Err(io::Error::other(gaps.join("; ")));
        }
        if cgroup_depth == 0 {
            gaps.push("the daemon is in the root cgroup, so every process that it can see is audited".into());
        }
        Ok((probe, labels))
    }

    fn load(&mut self, name: &str) -> io::Result<&mut RawTracePoint> {
        let program = self.programs.program_mut(name).expect("probe.c defines this program");
        let program: &mut RawTracePoint = program.try_into().map_err(explain)?;
        program.load().map_err(explain).context(format_args!("load the probe's program {name}"))?;
        Ok(program)
    }

    fn hook(&mut self, tracepoint: &str) -> io::Result<()> {
        let attached = self.load(tracepoint)?.attach(tracepoint);
        attached.map(drop).map_err(explain).context(format_args!("attach to the tracepoint {tracepoint}"))
    }

    /// Since the start: events that found the ring full, and threads that found their table full.
    pub fn losses(&self) -> [u64; 2] {
        [0, 1].map(|index| self.losses.get(&index, 0).unwrap_or_default())
    }
}

pub fn start_labelling(labels: Labels) {
    LABELS.get_or_init(|| Mutex::new(labels));
}

/// From now on, a sandbox's events carry `session_id`. Does nothing unless the audit runs.
///
/// `sandbox` gives the pid of its init, and a future that resolves when its processes are gone.
pub fn label<F: Future<Output = ()> + Send + 'static>(
    session_id: impl Display,
    sandbox: impl FnOnce() -> io::Result<(u32, F)>,
) {
    let Some(labels) = LABELS.get() else { return };
    // Init's pid stands for its pid namespace. The namespace's inode is closed to a daemon without
    // CAP_SYS_PTRACE, and is reused as soon as it is free.
    let insert = || -> io::Result<_> {
        let id: [u8; SESSION_ID_BYTES] = session_id.to_string().as_bytes().try_into().map_err(explain)?;
        let (init, gone) = sandbox()?;
        labels.lock().insert(init, id, 0).map_err(explain)?;
        Ok((init, id, gone))
    };
    match insert() {
        Ok((init, id, gone)) => {
            tokio::spawn(async move {
                gone.await;
                let mut labels = labels.lock();
                if labels.get(&init, 0).is_ok_and(|current| current == id) {
                    let _ = labels.remove(&init);
                }
            });
        }
        Err(error) => tracing::warn!(session = %session_id, %error, "audit events will lack the session id"),
    }
}

fn check_prerequisites() -> io::Result<()> {
    let held = capabilities(None)?.effective;
    if !held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON) && !held.contains(CapabilitySet::SYS_ADMIN)
    {
        return Err(io::Error::other("the daemon needs CAP_BPF and CAP_PERFMON, or CAP_SYS_ADMIN"));
    }
    let types = std::fs::File::open(KERNEL_TYPES);
    types.map(drop).context(format_args!("read the kernel's BTF (CONFIG_DEBUG_INFO_BTF) at {KERNEL_TYPES}"))
}

fn take_map<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> io::Result<T> {
    programs.take_map(name).expect("probe.c defines this map").try_into().map_err(explain)
}

/// One line that ends in the root cause. A verifier's log would run to pages.
fn explain(error: impl Error) -> io::Error {
    let mut message = error.to_string().lines().next().unwrap_or_default().to_owned();
    if let Some(cause) = std::iter::successors(error.source(), |cause| (*cause).source()).last()
        && !message.contains(&cause.to_string())
    {
        message += &format!(": {cause}");
    }
    io::Error::other(message)
}
