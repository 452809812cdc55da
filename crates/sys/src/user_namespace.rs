//! What this process's user namespace allows. Root in a rootless container is not the kernel's root.

use std::fs;
use std::os::unix::fs::MetadataExt;

/// `PROC_USER_INIT_INO`. A namespace's id maps do not tell, since any may map every id.
const INITIAL_INODE: u64 = 0xEFFF_FFFD;

/// A kernel without user namespaces has only the initial one.
pub fn is_initial() -> bool {
    fs::metadata("/proc/self/ns/user").map_or(true, |namespace| namespace.ino() == INITIAL_INODE)
}

/// How many uids and gids exist here, counting from 0 up to the first gap.
pub fn id_counts() -> (u32, u32) {
    let read = |path| fs::read_to_string(path).map_or(u32::MAX, |map| count_ids(&map));
    (read("/proc/self/uid_map"), read("/proc/self/gid_map"))
}

fn count_ids(map: &str) -> u32 {
    let parse = |line: &str| {
        let mut numbers = line.split_whitespace().flat_map(str::parse::<u32>);
        Some((numbers.next()?, numbers.nth(1)?))
    };
    let mut ranges: Vec<_> = map.lines().filter_map(parse).collect();
    ranges.sort_unstable();
    ranges.into_iter().fold(0, |end, (first, count)| if first == end { end + count } else { end })
}

#[cfg(test)]
mod tests {
    use super::count_ids;

    #[test]
    fn ids_are_counted_up_to_the_first_gap() {
        assert_eq!(count_ids("         0          0 4294967295\n"), u32::MAX);
        assert_eq!(count_ids("1 100000 65536\n0 1000 1\n70000 300000 5\n"), 65537);
        assert_eq!(count_ids("1000 1000 1\n"), 0);
    }
}
