//! Any layers unpack or are refused. None changes a lower layer or anything beside it, and none leaves a
//! device node or an overlay's attribute of its own.
#![no_main]

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_images::{Allowance, ImageError, unpack};
use execd_layers::{Directory, Need, descend, remove_tree};
use execd_sys::fs::{Order, xattr};
use landlock::{ABI, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr};
use rustix::fs::FileType;
use tar::{EntryType, Header};

const NAMES: [&str; 8] = ["a", "b", "..", ".", "", ".wh.a", ".wh..wh..opq", "bystander"];
const XATTRS: [&str; 4] =
    ["user.k", "user.overlay.redirect", "trusted.overlay.redirect", "system.posix_acl_default"];

/// Its kind, mode, path, target and attribute. Paths have few names, so that entries meet.
type Entry<'a> = (u8, u16, &'a [u8], &'a [u8], Option<(u8, &'a [u8])>);

fn path(names: &[u8]) -> String {
    Vec::from_iter(names.iter().take(6).map(|name| NAMES[usize::from(*name) % NAMES.len()])).join("/")
}

/// The entries, and then any bytes, whose headers get the checksum that the fuzzer would never guess.
fn layer(entries: &[Entry], tail: &[u8]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, mode, name, target, xattr) in entries {
        let mut records =
            vec![("path".into(), path(name).into_bytes()), ("linkpath".into(), path(target).into())];
        let key = |name: u8| format!("SCHILY.xattr.{}", XATTRS[usize::from(name) % XATTRS.len()]);
        records.extend(xattr.map(|(name, value)| (key(name), value.to_vec())));
        tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))
            .unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(EntryType::new(b'0' + kind % 7));
        header.set_mode((*mode).into());
        header.set_cksum();
        tar.append(&header, [].as_slice()).unwrap();
    }
    let mut bytes = std::mem::take(tar.get_mut());
    for block in tail.chunks(512) {
        let mut header = Header::new_old();
        header.as_mut_bytes()[..block.len()].copy_from_slice(block);
        header.set_cksum();
        bytes.extend(header.as_bytes());
    }
    bytes
}

/// Checks each entry of the tree at `root`, and lists what any change to it would alter.
fn inspect(root: &Path) -> Vec<String> {
    let parent = Directory::open(root.parent().unwrap(), Need::Read).unwrap();
    let mut lines = Vec::new();
    // Without root, it cannot enter a directory whose mode shuts its owner out.
    let _ = descend(&parent, root.file_name().unwrap(), |order, found| {
        let meta = &found.meta;
        assert!(
            meta.is_whiteout() || !matches!(meta.kind, FileType::CharacterDevice | FileType::BlockDevice)
        );
        lines.push(format!("{:?} {:o} {} {:?}", found.path, meta.mode, meta.links, meta.ctime));
        let is_open = meta.mode & 0o500 == 0o500 || rustix::process::geteuid().is_root();
        if order == Order::Pre && meta.is_dir() && is_open {
            let names = xattr::names(fs::File::open(root.with_file_name(found.path)).unwrap()).unwrap();
            assert!(!names.iter().any(|name| name.as_bytes().ends_with(b".overlay.redirect")));
        }
        std::io::Result::Ok(is_open)
    });
    lines
}

/// Has the kernel refuse this thread's writes elsewhere, so that a bug harms nothing and shows as an error.
fn confine_to(directory: &Path) {
    let writes = AccessFs::from_write(ABI::V3);
    let ruleset = Ruleset::default().handle_access(writes).unwrap().create().unwrap();
    ruleset
        .add_rule(PathBeneath::new(PathFd::new(directory).unwrap(), writes))
        .unwrap()
        .restrict_self()
        .unwrap();
}

libfuzzer_sys::fuzz_target!(|layers: [(bool, Vec<Entry>, &[u8]); 3]| {
    let scratch = tempfile::tempdir().unwrap();
    let bystander = scratch.path().join("bystander");
    fs::write(&bystander, "").unwrap();
    let mut lowers: Vec<PathBuf> = Vec::new();
    for (index, (is_alone, entries, tail)) in layers.iter().enumerate() {
        let root = scratch.path().join(index.to_string());
        fs::create_dir(&root).unwrap();
        let others = || Vec::from_iter(lowers.iter().chain([&bystander]).map(|path| inspect(path)));
        let before = others();
        let tar = layer(entries, tail);
        let work = || {
            confine_to(&root);
            unpack(tar.as_slice(), &root, (!is_alone).then_some(&lowers), &Allowance::new(1 << 20, 1000))
        };
        let outcome = std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        assert!(!matches!(outcome, Err(ImageError::Io(_))), "{outcome:?}");
        assert_eq!(others(), before);
        inspect(&root);
        if outcome.is_ok_and(|unpacked| !unpacked.needs_lowers) {
            lowers.insert(0, root);
        }
    }
    remove_tree(scratch.path()).unwrap();
});
