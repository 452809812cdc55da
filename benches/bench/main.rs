//! The benchmark: the release binary over keep-alive HTTP, each figure beside a baseline from the
//! same run. Arguments pick sections by name.

mod branching;
mod client;
mod code;
mod commands;
mod confinement;
mod daemon;
mod files;
mod report;
mod sessions;
mod terminals;

const SECTIONS: &[(&str, fn())] = &[
    ("create", sessions::create),
    ("memory", sessions::memory),
    ("branch", branching::branch),
    ("commit", branching::commit),
    ("diff", branching::diff),
    ("command", commands::start),
    ("stream", commands::stream),
    ("keystroke", terminals::keystroke),
    ("proxy", terminals::proxy),
    ("transfer", files::transfer),
    ("search", files::search),
    ("code", code::cells),
    ("confinement", confinement::overhead),
];

fn main() {
    let chosen: Vec<String> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, section) in
        SECTIONS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|wanted| wanted == name))
    {
        println!("\n## {name}\n");
        section();
    }
}
