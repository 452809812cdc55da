//! The benchmark: the release binary over keep-alive HTTP, each figure beside a baseline from the
//! same run. Arguments pick sections by name. `--peer URL` measures another daemon on this machine.

mod archives;
mod baselines;
mod branching;
mod changes;
mod client;
mod code;
mod commands;
mod confinement;
mod crowd;
mod daemon;
mod files;
mod flood;
mod image_sessions;
mod lifecycle;
mod load;
mod podman;
mod python;
mod real_work;
mod registry;
mod relay;
mod report;
mod sessions;
mod snapshots;
mod terminals;
mod worker;

/// Whether a section uses only routes that any daemon with this API has.
const SHARED: bool = true;
const OURS: bool = false;

const SECTIONS: &[(&str, fn(), bool)] = &[
    ("create", sessions::create, SHARED),
    ("image-create", image_sessions::create, OURS),
    ("run", sessions::run, SHARED),
    ("throughput", load::throughput, SHARED),
    ("floor", load::floor, OURS),
    ("real-work", real_work::real_work, OURS),
    ("rollout", load::rollout, OURS),
    ("memory", crowd::memory, OURS),
    ("crowd", crowd::thousands, OURS),
    ("crowd-commit", crowd::commit, OURS),
    ("branch", branching::branch, OURS),
    ("commit", branching::commit, OURS),
    ("diff", branching::diff, OURS),
    ("load", archives::load, OURS),
    ("load-large", archives::load_large, OURS),
    ("snapshot", snapshots::take, OURS),
    ("lifecycle", lifecycle::lifecycle, OURS),
    ("pull", registry::pull, OURS),
    ("pull-large", registry::pull_large, OURS),
    ("filtered", changes::filtered, OURS),
    ("growth", changes::growth, OURS),
    ("command", commands::start, SHARED),
    ("stream", commands::stream, SHARED),
    ("flood", flood::neighbour, OURS),
    ("keystroke", terminals::keystroke, OURS),
    ("proxy", terminals::proxy, OURS),
    ("relay", relay::relay, OURS),
    ("transfer", files::transfer, OURS),
    ("search", files::search, SHARED),
    ("code", code::cells, OURS),
    ("confinement", confinement::overhead, OURS),
    ("python", python::client, OURS),
    ("fleet", python::fleet, OURS),
];

fn main() {
    let (mut arguments, mut chosen) = (std::env::args().skip(1), Vec::new());
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--peer" => daemon::use_peer(&arguments.next().expect("--peer takes a URL")),
            // Cargo adds this.
            "--bench" => {}
            name if SECTIONS.iter().any(|(known, ..)| *known == name) => chosen.push(argument),
            other => panic!(
                "{other:?} is none of {:?}",
                SECTIONS.iter().map(|(name, ..)| name).collect::<Vec<_>>()
            ),
        }
    }
    for (name, section, is_shared) in SECTIONS {
        if (chosen.is_empty() || chosen.iter().any(|wanted| wanted == name))
            && (*is_shared || !daemon::is_peer())
        {
            println!("\n## {name}\n");
            section();
        }
    }
}
