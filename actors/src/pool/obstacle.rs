//! Explains why no session starts. An errno does not say which of the host's settings caused it.

use std::fs;
use std::path::Path;

use execd_api::isolated::Obstacle;

const OLDEST_KERNEL: [u32; 2] = [5, 12];
/// gVisor gives this as its kernel's build date.
const GVISOR_DATE: &str = "Sun Jan 10 15:06:54 PST 2016";

/// Adds to `cause`, the error of a trial session, what on this host accounts for it. This blocks.
pub fn explain(cause: &str) -> String {
    find(cause).map_or_else(|| cause.into(), |obstacle| format!("{cause}; {}", obstacle.description()))
}

fn find(cause: &str) -> Option<Obstacle> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    if release.contains("gvisor") || system.version().to_string_lossy().contains(GVISOR_DATE) {
        return Some(Obstacle::Gvisor);
    }
    // The cause may be bubblewrap's output, so there is only the text of its errno to go by.
    let says = |texts: &[&str]| texts.iter().any(|text| cause.contains(text));
    let has_filter = read("/proc/self/status").contains("Seccomp:\t2");
    if says(&["Function not implemented", "cannot be opened with openat2"]) {
        let numbers: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        let is_old = numbers.as_slice() < OLDEST_KERNEL.as_slice();
        return is_old.then_some(Obstacle::OldKernel).or(has_filter.then_some(Obstacle::HiddenCalls));
    }
    if says(&["as uid"]) || !says(&["Operation not permitted", "Permission denied", "No space left"]) {
        return None;
    }
    let is_in_proc = |mount: &str| mount.contains(" /proc/") && !mount.contains("binfmt_misc");
    if says(&["mount a new /proc"]) && read("/proc/self/mounts").lines().any(is_in_proc) {
        return Some(Obstacle::CoveredProc);
    }
    let label = read("/proc/self/attr/current");
    if !execd_sys::fs::may_mount() {
        if read("/proc/sys/user/max_user_namespaces") == "0"
            || read("/proc/sys/kernel/unprivileged_userns_clone") == "0"
        {
            return Some(Obstacle::NoUserNamespaces);
        }
        let has_no_profile = matches!(label.as_str(), "" | "unconfined");
        if read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" && has_no_profile {
            return Some(Obstacle::AppArmorRestriction);
        }
        if is_in_container() {
            return Some(Obstacle::NoCapability);
        }
    }
    (has_filter || label.ends_with("(enforce)") || label.contains(":container_t:"))
        .then_some(Obstacle::Confinement)
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim_end_matches(['\n', '\0']).into()
}

/// By the marks of Docker, Podman and Kubernetes.
fn is_in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists())
        || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}
