//! Divides a plan among the parts of a workspace between which no file can be renamed.
//!
//! A Btrfs subvolume and a directory with a project quota are no mount points, yet a rename into one gives
//! `EXDEV`. So each is a *region* with a staging directory of its own, and a target in the journal.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fs::inherited_project;

use super::CommitReport;
use super::step::{StageSlot, Step};
use crate::directory::{Directory, Need};

#[derive(Default)]
pub struct Region {
    /// Its top directory, from the workspace.
    pub path: PathBuf,
    /// They start at that directory.
    pub steps: Vec<Step>,
    /// The path of each file to stage, from the workspace and in the order of the walk.
    pub files: Vec<(PathBuf, StageSlot)>,
}

/// A directory that the steps have entered.
struct Level {
    /// Absent if the commit is yet to make it.
    directory: Option<Directory>,
    /// Its device and project.
    kind: (u64, Option<u32>),
    region: usize,
}

fn kind_of(directory: &Directory) -> io::Result<(u64, Option<u32>)> {
    Ok((directory.meta()?.dev, inherited_project(directory)))
}

/// The first region is that of the workspace's root. Each other has steps.
pub fn divide(
    workspace: Directory,
    steps: Vec<Step>,
    files: Vec<(PathBuf, StageSlot)>,
    report: &mut CommitReport,
) -> io::Result<Vec<Region>> {
    let removed = removed_directories(&steps);
    let mut regions = vec![Region::default()];
    let mut region_of_slot = HashMap::new();
    let mut stack = vec![Level { kind: kind_of(&workspace)?, directory: Some(workspace), region: 0 }];
    let mut path = PathBuf::new();
    for step in steps {
        if matches!(step, Step::Leave(_)) {
            stack.pop();
            path.pop();
        }
        let here = stack.last().expect("the root is never left");
        let region = here.region;
        match &step {
            Step::Enter(name, times) => {
                path.push(name);
                let parent = here.directory.as_ref().filter(|_| times.is_some());
                let directory = parent.map(|parent| parent.child(name, Need::Read)).transpose()?.flatten();
                let kind = directory.as_ref().map_or(Ok(here.kind), kind_of)?;
                // A staging directory would keep it from being removed, and files can leave a project.
                let is_removed_project = kind.0 == here.kind.0 && removed.contains(&path);
                stack.push(match kind == here.kind || is_removed_project {
                    true => Level { directory, kind: here.kind, region },
                    false => Level { directory, kind, region: find_or_add(&mut regions, &path) },
                });
            }
            Step::Put { slot, .. } if region > 0 => {
                region_of_slot.insert(slot.0, region);
            }
            _ => {}
        }
        regions[region].steps.push(step);
    }
    for (path, slot) in files {
        regions[region_of_slot.get(&slot.0).copied().unwrap_or(0)].files.push((path, slot));
    }
    regions.retain(|region| region.path.as_os_str().is_empty() || !region.steps.is_empty());
    for region in regions.iter().filter(|region| removed.contains(&region.path)) {
        report.note_drop(&region.path, "the removal of a subvolume, which is left empty");
    }
    Ok(regions)
}

fn find_or_add(regions: &mut Vec<Region>, path: &Path) -> usize {
    regions.iter().position(|region| region.path == path).unwrap_or_else(|| {
        regions.push(Region { path: path.into(), ..Region::default() });
        regions.len() - 1
    })
}

fn removed_directories(steps: &[Step]) -> HashSet<PathBuf> {
    let mut removed = HashSet::new();
    let mut path = PathBuf::new();
    for step in steps {
        match step {
            Step::Enter(name, _) => path.push(name),
            Step::Leave(_) => {
                path.pop();
            }
            Step::TakeDirectory { name, .. } => {
                removed.insert(path.join(name));
            }
            _ => {}
        }
    }
    removed
}
