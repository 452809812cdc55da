//! The filter of the container profile: the calls that Docker's default profile allows.
//!
//! seccompiler handles one architecture and one action, and a container also runs 32-bit programs.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;

use super::{IF_AT_LEAST, IF_EQUAL, Instruction, JUMP, LOAD, RETURN, fail_with};

/// The names of all architectures, each of which has only some. See `verdict` for those with conditions.
const ALLOWED: &str = include_str!("allowed_calls.txt");

const IF_ANY_BIT: u16 = 0x45;
const ALLOW: Instruction = Instruction(RETURN, 0, 0, libc::SECCOMP_RET_ALLOW);

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// One way of calling the kernel.
struct Abi {
    /// Its `AUDIT_ARCH_*` value.
    architecture: u32,
    calls: Vec<(&'static str, i32)>,
    /// Allowed calls that `calls` does not name.
    private_calls: Option<RangeInclusive<u32>>,
}

macro_rules! abi {
    ($table:ident, $architecture:literal, $private_calls:expr) => {
        Abi {
            architecture: $architecture,
            calls: syscalls::$table::Sysno::iter().map(|call| (call.name(), call.id())).collect(),
            private_calls: $private_calls,
        }
    };
}

#[cfg(target_arch = "x86_64")]
fn abis() -> [Abi; 2] {
    [abi!(x86_64, 0xc000_003e, None), abi!(x86, 0x4000_0003, None)]
}

#[cfg(target_arch = "aarch64")]
fn abis() -> [Abi; 2] {
    // From `breakpoint` to `get_tls`.
    [abi!(aarch64, 0xc000_00b7, None), abi!(arm, 0x4000_0028, Some(0xf_0001..=0xf_0006))]
}

#[cfg(target_arch = "riscv64")]
fn abis() -> [Abi; 1] {
    [abi!(riscv64, 0xc000_00f3, None)]
}

/// Allows what the list names and `deny` does not.
pub fn compile(deny: &[String]) -> Vec<Instruction> {
    let is_denied = |name: &str| deny.iter().any(|denied| denied == name);
    let allowed: HashSet<_> = ALLOWED.split_whitespace().filter(|name| !is_denied(name)).collect();
    let mut program = vec![Instruction(LOAD, 0, 0, ARCHITECTURE)];
    for abi in abis() {
        let search = search(&ranges(&abi, &allowed));
        program.extend([Instruction(IF_EQUAL, 1, 0, abi.architecture), skip(search.len() + 1)]);
        program.push(Instruction(LOAD, 0, 0, NUMBER));
        program.extend(search);
    }
    program.push(Instruction(RETURN, 0, 0, libc::SECCOMP_RET_KILL_PROCESS));
    program
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Allow,
    Deny,
    /// The call fails as on a kernel that lacks it, so that programs fall back to an older one.
    Missing,
    Clone,
    Personality,
    Prlimit,
    Socket,
}

fn verdict(name: &str, allowed: &HashSet<&str>) -> Verdict {
    match name {
        // A filter cannot read its flags.
        "clone3" => Verdict::Missing,
        _ if !allowed.contains(name) => Verdict::Deny,
        "clone" => Verdict::Clone,
        "personality" => Verdict::Personality,
        "prlimit64" => Verdict::Prlimit,
        "socket" => Verdict::Socket,
        _ => Verdict::Allow,
    }
}

impl Verdict {
    /// Every path through these steps ends in a return.
    fn steps(self) -> Vec<Instruction> {
        const NAMESPACES: i32 = libc::CLONE_NEWCGROUP
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWNET
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWUSER
            | libc::CLONE_NEWUTS;
        /// `PER_LINUX32`, `UNAME26` and `ADDR_NO_RANDOMIZE`, which debuggers and sanitizers set.
        const PERSONALITIES: u32 = 0x8 | 0x2_0000 | 0x4_0000;
        const ASK_PERSONALITY: u32 = u32::MAX;
        // All of these architectures are little-endian.
        let low_half = |argument: u32| Instruction(LOAD, 0, 0, ARGUMENTS + 8 * argument);
        let high_half = |argument: u32| Instruction(LOAD, 0, 0, ARGUMENTS + 8 * argument + 4);
        let deny = fail_with(libc::EPERM);
        match self {
            Self::Allow => vec![ALLOW],
            Self::Deny => vec![deny],
            Self::Missing => vec![fail_with(libc::ENOSYS)],
            Self::Clone => {
                vec![low_half(0), Instruction(IF_ANY_BIT, 0, 1, NAMESPACES.cast_unsigned()), deny, ALLOW]
            }
            Self::Personality => vec![
                low_half(0),
                Instruction(IF_EQUAL, 2, 0, ASK_PERSONALITY),
                Instruction(IF_ANY_BIT, 0, 1, !PERSONALITIES),
                deny,
                ALLOW,
            ],
            // A root workload shares init's uid, which is all that changing init's limits takes.
            Self::Prlimit => vec![
                low_half(0),
                Instruction(IF_EQUAL, 0, 5, 1),
                low_half(2),
                Instruction(IF_EQUAL, 0, 2, 0),
                high_half(2),
                Instruction(IF_EQUAL, 1, 0, 0),
                deny,
                ALLOW,
            ],
            // No namespace confines the sockets to a hypervisor.
            Self::Socket => {
                vec![low_half(0), Instruction(IF_EQUAL, 0, 1, libc::AF_VSOCK.cast_unsigned()), deny, ALLOW]
            }
        }
    }
}

/// The first number of each run of calls that have one verdict, from 0 upwards. A number without a
/// name is `Missing`, which covers newer calls and those of x32.
fn ranges(abi: &Abi, allowed: &HashSet<&str>) -> Vec<(u32, Verdict)> {
    let named = abi.calls.iter().map(|(name, number)| (number.cast_unsigned(), verdict(name, allowed)));
    let private = abi.private_calls.clone().into_iter().flatten().map(|number| (number, Verdict::Allow));
    let mut starts = BTreeMap::from([(0, Verdict::Missing)]);
    for (number, verdict) in named.chain(private) {
        starts.insert(number, verdict);
        starts.entry(number + 1).or_insert(Verdict::Missing);
    }
    let mut ranges = Vec::from_iter(starts);
    ranges.dedup_by_key(|(_, verdict)| *verdict);
    ranges
}

/// A binary search for the loaded number. On loading a filter, the kernel runs it for every call.
fn search(ranges: &[(u32, Verdict)]) -> Vec<Instruction> {
    if let [(_, verdict)] = ranges {
        return verdict.steps();
    }
    let (low, high) = ranges.split_at(ranges.len() / 2);
    let low_steps = search(low);
    let branch = match u8::try_from(low_steps.len()) {
        Ok(length) => vec![Instruction(IF_AT_LEAST, length, 0, high[0].0)],
        Err(_) => vec![Instruction(IF_AT_LEAST, 0, 1, high[0].0), skip(low_steps.len())],
    };
    [branch, low_steps, search(high)].concat()
}

fn skip(steps: usize) -> Instruction {
    Instruction(JUMP, 0, 0, u32::try_from(steps).expect("there are few system calls"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The errno that the filter gives, or 0.
    fn run(program: &[Instruction], architecture: u32, number: u32, first_argument: u32) -> i32 {
        let mut place = 0;
        let mut loaded = 0;
        loop {
            let Instruction(operation, yes, no, value) = program[place];
            let branch = |holds| usize::from(if holds { yes } else { no });
            place += 1;
            match (operation, value) {
                (RETURN, libc::SECCOMP_RET_KILL_PROCESS) => return -1,
                (RETURN, _) => return (value & libc::SECCOMP_RET_DATA).cast_signed(),
                (LOAD, NUMBER) => loaded = number,
                (LOAD, ARCHITECTURE) => loaded = architecture,
                (LOAD, ARGUMENTS) => loaded = first_argument,
                (LOAD, _) => loaded = 0,
                (JUMP, _) => place += value as usize,
                (IF_EQUAL, _) => place += branch(loaded == value),
                (IF_AT_LEAST, _) => place += branch(loaded >= value),
                (IF_ANY_BIT, _) => place += branch(loaded & value != 0),
                _ => panic!("unknown operation {operation}"),
            }
        }
    }

    #[test]
    fn exactly_the_listed_calls_are_allowed_in_every_abi() {
        let program = compile(&["chroot".into()]);
        for Abi { architecture, calls, .. } in abis() {
            for (name, number) in calls {
                let expected = match name {
                    "clone3" => libc::ENOSYS,
                    "chroot" => libc::EPERM,
                    _ if ALLOWED.split_whitespace().any(|allowed| allowed == name) => 0,
                    _ => libc::EPERM,
                };
                assert_eq!(run(&program, architecture, number.cast_unsigned(), 0), expected, "{name}");
            }
            for unknown in [2000, 0x4000_0001, u32::MAX] {
                assert_eq!(run(&program, architecture, unknown, 0), libc::ENOSYS);
            }
        }
        assert_eq!(run(&program, 0, 0, 0), -1);
    }

    #[test]
    fn arguments_decide_in_every_abi() {
        let program = compile(&[]);
        for Abi { architecture, calls, .. } in abis() {
            for (call, argument, expected) in [
                ("clone", libc::SIGCHLD | libc::CLONE_VM, 0),
                ("clone", libc::SIGCHLD | libc::CLONE_NEWUSER, libc::EPERM),
                ("personality", -1, 0),
                ("personality", libc::ADDR_NO_RANDOMIZE, 0),
                ("personality", libc::READ_IMPLIES_EXEC, libc::EPERM),
                ("prlimit64", 1, 0),
                ("socket", libc::AF_INET, 0),
                ("socket", libc::AF_VSOCK, libc::EPERM),
            ] {
                let number = calls.iter().find(|(name, _)| *name == call).unwrap().1.cast_unsigned();
                assert_eq!(run(&program, architecture, number, argument.cast_unsigned()), expected, "{call}");
            }
        }
    }
}
