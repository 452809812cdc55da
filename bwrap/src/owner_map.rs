//! How `map_owner` shows the owners of a workspace's files.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use execd_sys::process::{Identity, own_ids};
use serde::{Deserialize, Serialize};

/// Exchanges two uids and two gids: those of the workspace's directory, and the workload's. Every
/// other id stays, so each file has an owner on both sides and can be copied up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerMap {
    uids: [u32; 2],
    gids: [u32; 2],
}

impl OwnerMap {
    /// `None` if the workspace is the workload's already.
    pub(crate) fn between(workspace: &Metadata, workload: Identity) -> Option<Self> {
        let (uid, gid) = host_ids(workload);
        let map = Self { uids: [workspace.uid(), uid], gids: [workspace.gid(), gid] };
        ((workspace.uid(), workspace.gid()) != (uid, gid)).then_some(map)
    }

    /// The texts of a user namespace's `uid_map` and `gid_map`. See user_namespaces(7).
    pub(crate) fn id_maps(&self) -> [String; 2] {
        [self.uids, self.gids].map(exchange)
    }
}

/// The uid and gid with which the host checks the workload's access to files.
pub(crate) fn host_ids(workload: Identity) -> (u32, u32) {
    if workload.mapped { own_ids() } else { (workload.uid, workload.gid) }
}

fn exchange([a, b]: [u32; 2]) -> String {
    let low = a.min(b);
    let high = a.max(b);
    // The highest number is no id.
    let above = high.saturating_add(1);
    let mut ranges = vec![(0, 0, low), (low, high, 1), (above, above, u32::MAX - above)];
    if low != high {
        ranges.extend([(high, low, 1), (low + 1, low + 1, high - low - 1)]);
    }
    ranges.retain(|(.., count)| *count > 0);
    ranges.iter().map(|(inside, outside, count)| format!("{inside} {outside} {count}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ids_are_exchanged_and_the_rest_stay() {
        assert_eq!(exchange([1000, 0]), "0 1000 1\n1001 1001 4294966294\n1000 0 1\n1 1 999\n");
        assert_eq!(exchange([5, 5]), "0 0 5\n5 5 1\n6 6 4294967289\n");
        assert_eq!(exchange([u32::MAX - 2, u32::MAX - 1]).lines().count(), 3);
    }
}
