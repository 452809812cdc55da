//! The system calls that a workload may not make.

mod allow_list;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::Path;

use rustix::io::Errno;
use rustix::thread::set_no_new_privs;
use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use syscalls::Sysno;

use super::raw::{Instruction, load_filter};
use crate::error::IoContext;

const DEFAULT_DENY: &str = "mount umount2 chroot pivot_root ptrace process_vm_readv process_vm_writev kcmp \
    init_module finit_module delete_module bpf seccomp personality add_key request_key keyctl iopl ioperm \
    reboot syslog swapon swapoff setns unshare name_to_handle_at open_by_handle_at userfaultfd kexec_load \
    kexec_file_load acct perf_event_open io_uring_setup io_uring_enter io_uring_register";

/// These fail as on a kernel without them, since every program that uses them expects that.
const DENIED_AS_MISSING: [Sysno; 3] =
    [Sysno::io_uring_setup, Sysno::io_uring_enter, Sysno::io_uring_register];

/// Denying `mount` means little while these work.
const NEWER_MOUNT_CALLS: [&str; 8] =
    ["fsopen", "fsconfig", "fsmount", "fspick", "open_tree", "open_tree_attr", "move_mount", "mount_setattr"];

const MAX_INSTRUCTIONS: usize = 4096;
const ARCHITECTURE_CHECK_STEPS: usize = 3;

// Operations of classic BPF.
const LOAD: u16 = 0x20;
const JUMP: u16 = 0x05;
const RETURN: u16 = 0x06;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;

/// Compiled filters, in the order of loading.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seccomp {
    filters: Vec<Vec<Instruction>>,
    profile_sha256: Option<String>,
    /// Whether loading leaves `no_new_privs` unset, which takes `CAP_SYS_ADMIN`.
    allows_setuid: bool,
}

impl Seccomp {
    /// Compiles `deny`, or else the built-in list.
    pub fn deny_list(deny: Option<&[String]>) -> io::Result<Self> {
        let names: Vec<&str> = match deny {
            Some(names) => names.iter().map(String::as_str).collect(),
            None => DEFAULT_DENY.split_whitespace().collect(),
        };
        for name in deny.into_iter().flatten().filter(|name| name.parse::<Sysno>().is_err()) {
            tracing::warn!(?name, "seccomp_deny names a system call that is unknown here; skipping it");
        }
        let deny_list = compile(names).map_err(io::Error::other).context("compile the seccomp deny list")?;
        Ok(Self { filters: vec![deny_list], profile_sha256: None, allows_setuid: false })
    }

    /// The deny list, and the filter at `profile` if there is one.
    pub fn new(deny: Option<&[String]>, profile: &Path) -> io::Result<Self> {
        let deny_list = Self::deny_list(deny)?;
        match std::fs::read(profile) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(deny_list),
            read => {
                let load = |bytes: Vec<u8>| Ok((parse(&bytes)?, Sha256::digest(&bytes)));
                let (filter, hash) = read.and_then(load).context(format_args!("load {profile:?}"))?;
                let profile_sha256 = Some(hash.iter().map(|byte| format!("{byte:02x}")).collect());
                // The deny list goes last: it forbids loading another filter.
                Ok(Self { filters: [vec![filter], deny_list.filters].concat(), profile_sha256, ..deny_list })
            }
        }
    }

    /// The filters of the container profile: Docker's allow list, less `deny`, in place of the deny list.
    pub fn for_containers(&self, deny: Option<&[String]>) -> Self {
        let mut filters = self.filters.clone();
        filters.pop();
        filters.push(allow_list::compile(deny.unwrap_or_default()));
        Self { filters, profile_sha256: self.profile_sha256.clone(), allows_setuid: true }
    }

    pub fn profile_sha256(&self) -> Option<&str> {
        self.profile_sha256.as_deref()
    }

    /// Confines the calling thread and its future children. It makes only system calls.
    pub fn apply(&self) -> Result<(), Errno> {
        if !self.allows_setuid {
            set_no_new_privs(true)?;
        }
        self.filters.iter().try_for_each(|filter| load_filter(filter))
    }

    /// Checks that this kernel takes the filters, on a thread that then ends.
    pub(crate) fn tried(self) -> io::Result<Self> {
        let loaded =
            std::thread::scope(|scope| scope.spawn(|| self.apply()).join().unwrap_or(Err(Errno::INVAL)));
        loaded.context("load a seccomp filter").map(|()| self)
    }

    /// Makes `clone3` look missing to the calling thread and all that it starts.
    pub fn hide_clone3() -> io::Result<()> {
        let allow = Instruction(RETURN, 0, 0, libc::SECCOMP_RET_ALLOW);
        let filter = [preamble(true), vec![allow]].concat();
        // `no_new_privs` would break sudo in commands, so set it only where the kernel insists.
        Ok(load_filter(&filter).or_else(|_| set_no_new_privs(true).and_then(|()| load_filter(&filter)))?)
    }
}

fn parse(bytes: &[u8]) -> io::Result<Vec<Instruction>> {
    match bytes.as_chunks::<8>() {
        (instructions, []) if (1..=MAX_INSTRUCTIONS).contains(&instructions.len()) => Ok(instructions
            .iter()
            .map(|&[c0, c1, jt, jf, k @ ..]| {
                Instruction(u16::from_ne_bytes([c0, c1]), jt, jf, u32::from_ne_bytes(k))
            })
            .collect()),
        _ => {
            Err(io::Error::other(format!("it is not a BPF program of 1 to {MAX_INSTRUCTIONS} instructions")))
        }
    }
}

fn compile(mut names: Vec<&str>) -> Result<Vec<Instruction>, seccompiler::BackendError> {
    let first_argument = |operator, value| {
        SeccompRule::new(vec![SeccompCondition::new(0, SeccompCmpArgLen::Dword, operator, value)?])
    };
    let number = |call: Sysno| i64::from(call.id());
    let mut rules = BTreeMap::new();
    // A root workload shares init's uid, which is all that changing init's limits takes.
    rules.insert(number(Sysno::prlimit64), vec![first_argument(SeccompCmpOp::Eq, 1)?]);
    let deny_namespaces = names.contains(&"unshare");
    if deny_namespaces {
        // Every other kind of namespace needs a capability that the workload lacks.
        let flag = u64::from(libc::CLONE_NEWUSER.cast_unsigned());
        rules.insert(number(Sysno::clone), vec![first_argument(SeccompCmpOp::MaskedEq(flag), flag)?]);
    }
    if names.contains(&"mount") {
        names.extend(NEWER_MOUNT_CALLS);
    }
    let listed = |as_missing: bool| {
        let calls = names.iter().filter_map(|name| name.parse::<Sysno>().ok());
        calls
            .filter(|call| DENIED_AS_MISSING.contains(call) == as_missing)
            .map(|call| call.id().cast_unsigned())
            .collect()
    };

    let denied = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, denied, std::env::consts::ARCH.try_into()?)?;
    let program = seccompiler::BpfProgram::try_from(filter)?;
    let mut body = program.into_iter().map(|step| Instruction(step.code, step.jt, step.jf, step.k));
    // Its check of the architecture goes first, which halves the kernel's work on loading the filter.
    let mut filter: Vec<_> = body.by_ref().take(ARCHITECTURE_CHECK_STEPS).collect();
    assert!(is_architecture_check(&filter), "seccompiler's program begins in an unknown way: {filter:?}");
    filter.extend(preamble(deny_namespaces));
    filter.extend(deny_each(listed(true), libc::ENOSYS));
    filter.extend(deny_each(listed(false), libc::EACCES));
    filter.extend(body);
    Ok(filter)
}

/// Whether `steps` load the architecture and kill the process unless it is the expected one. Only
/// then does no jump cross their end, so that other instructions can be inserted there.
fn is_architecture_check(steps: &[Instruction]) -> bool {
    const ARCHITECTURE_OFFSET: u32 = 4;
    matches!(
        steps,
        [
            Instruction(LOAD, 0, 0, ARCHITECTURE_OFFSET),
            Instruction(IF_EQUAL, 1, 0, _),
            Instruction(RETURN, 0, 0, libc::SECCOMP_RET_KILL_PROCESS),
        ]
    )
}

/// Denies the call whose number is loaded if it is one of these. On loading a filter, the kernel runs
/// it for every call. Over seccompiler's one long chain that took a third as long as starting bash.
fn deny_each(numbers: BTreeSet<u32>, errno: i32) -> Vec<Instruction> {
    const GROUP: usize = 6;
    let numbers = Vec::from_iter(numbers);
    let mut program = VecDeque::new();
    for group in numbers.chunks(GROUP).rev() {
        let past_the_rest = u32::try_from(program.len() + 1).expect("there are few system calls");
        program.push_front(fail_with(errno));
        program.push_front(Instruction(JUMP, 0, 0, past_the_rest));
        let mut to_denial = 0;
        for number in group {
            to_denial += 1;
            program.push_front(Instruction(IF_EQUAL, to_denial, 0, *number));
        }
        program.push_front(Instruction(IF_GREATER, to_denial + 2, 0, group[group.len() - 1]));
    }
    program.into()
}

fn fail_with(errno: i32) -> Instruction {
    Instruction(RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

/// The two checks that seccompiler cannot express.
fn preamble(hide_clone3: bool) -> Vec<Instruction> {
    const LOAD_CALL_NUMBER: Instruction = Instruction(LOAD, 0, 0, 0);
    const X32_BIT: u32 = 0x4000_0000;
    let if_at_least = |value| Instruction(IF_AT_LEAST, 0, 1, value);
    let if_equal = |value| Instruction(IF_EQUAL, 0, 1, value);
    // The x32 ABI offers every call again under a second number.
    let mut program = vec![LOAD_CALL_NUMBER, if_at_least(X32_BIT), fail_with(libc::EACCES)];
    if hide_clone3 {
        // A filter cannot read clone3's flags. On ENOSYS, C libraries fall back to clone.
        program.extend([if_equal(Sysno::clone3.id().cast_unsigned()), fail_with(libc::ENOSYS)]);
    }
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_of_another_architecture_is_fatal_before_its_number_is_read() {
        let filter = compile(vec!["mount"]).unwrap();
        let [load, compare, kill, next, ..] = filter[..] else { panic!("{filter:?}") };
        assert_eq!((load.3, compare.0, compare.1, compare.2), (4, IF_EQUAL, 1, 0));
        assert_eq!((kill.0, kill.3, next.3), (RETURN, libc::SECCOMP_RET_KILL_PROCESS, 0));
    }

    #[test]
    fn exactly_the_listed_numbers_are_denied() {
        let listed: BTreeSet<u32> = (1..25).map(|step| step * step).collect();
        let program = deny_each(listed.clone(), libc::EACCES);
        for number in 0..700 {
            let mut place = 0;
            while let Some(&Instruction(operation, yes, no, value)) =
                program.get(place).filter(|step| step.0 != RETURN)
            {
                let holds = if operation == IF_EQUAL { number == value } else { number > value };
                place += 1 + if operation == JUMP {
                    value as usize
                } else {
                    usize::from(if holds { yes } else { no })
                };
            }
            assert_eq!(
                (place < program.len(), place <= program.len()),
                (listed.contains(&number), true),
                "{number}"
            );
        }
    }
}
