//! Decides which processes a run has started.
//!
//! Each inherits the run's [`Tag`], but can replace it. So descent counts too, and the start time
//! for a process whose parent is the shell or has exited.

use std::collections::{HashMap, HashSet};

use procfs::process::{Process, Stat};
use rustix::process::{Resource, getrlimit};

use super::stop::Spawned;
use super::table::{all, tag_limit, thread_states};
use super::tag::Tag;

pub struct RunProcesses {
    tag: Tag,
    shell: Option<i32>,
    /// The pid and start time of each member found so far. A member stays one when its parent dies.
    found: HashSet<(i32, u64)>,
}

impl RunProcesses {
    /// `shell` leads a session of its own.
    pub fn new(tag: Tag, shell: Option<i32>) -> Self {
        Self { tag, shell, found: HashSet::new() }
    }

    /// The members that have not exited, with the shell first. Init passes `spawned`, the processes
    /// that it has started. On the host it is `None`, since any program may have left an orphan there.
    pub fn scan(&mut self, spawned: Option<&Spawned>) -> Vec<Stat> {
        let inspect = |process: Process| Some((process.stat().ok()?, tag_limit(&process)));
        let processes: Vec<_> = all().filter_map(inspect).collect();
        let sessions: HashMap<_, _> = processes.iter().map(|(stat, _)| (stat.pid, stat.session)).collect();
        let mut members = Vec::new();
        let mut others_by_parent: HashMap<i32, Vec<Stat>> = HashMap::new();
        for (stat, limit) in processes {
            let has_parent_in_session = sessions.get(&stat.ppid) == Some(&stat.session);
            if self.is_member(&stat, limit, has_parent_in_session, spawned) {
                members.push(stat);
            } else {
                others_by_parent.entry(stat.ppid).or_default().push(stat);
            }
        }
        let mut next = 0;
        while let Some(pid) = members.get(next).map(|member| member.pid) {
            // The shell is also the parent of earlier runs' jobs.
            if Some(pid) != self.shell {
                members.extend(others_by_parent.remove(&pid).unwrap_or_default());
            }
            next += 1;
        }
        self.found = members.iter().map(|member| (member.pid, member.starttime)).collect();
        members.retain(|member| {
            Process::new(member.pid).is_ok_and(|process| thread_states(&process).next().is_some())
        });
        members.sort_by_key(|member| Some(member.pid) != self.shell);
        members
    }

    fn is_member(
        &self,
        stat: &Stat,
        limit: Option<u64>,
        has_parent_in_session: bool,
        spawned: Option<&Spawned>,
    ) -> bool {
        if Some(stat.pid) == self.shell
            || limit == Some(self.tag.limit())
            || self.found.contains(&(stat.pid, stat.starttime))
        {
            return true;
        }
        if stat.starttime < self.tag.start_tick() {
            return false;
        }
        let has_other_tag = limit.is_some_and(Tag::is_tag);
        if Some(stat.ppid) == self.shell {
            // The run before may have started a job within the same tick.
            return stat.starttime > self.tag.start_tick() || !has_other_tag;
        }
        if has_other_tag || has_parent_in_session {
            return false;
        }
        // An orphan outside every shell's session has no known origin. It is taken for the run's if
        // its limit has been changed, which spares the daemons of a terminal.
        let is_untraceable = |spawned: &Spawned| {
            let unchanged = if spawned.is_container {
                Some(Tag::outside_runs())
            } else {
                getrlimit(Resource::Locks).current
            };
            stat.ppid == 1 && !spawned.pids.contains(&stat.session) && limit != unchanged
        };
        Some(stat.session) == self.shell || spawned.is_some_and(is_untraceable)
    }
}
