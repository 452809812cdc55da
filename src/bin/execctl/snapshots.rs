//! `snapshot` and `snapshots`.

use anyhow::Result;
use clap::Args;
use execd_api::isolated::{SessionSnapshot, SnapshotRequest};
use execd_api::lifecycle::{MAX_PAGE_SIZE, Page, Snapshot};
use execd_api::paths;
use indicatif::HumanBytes;
use serde_json::json;

use crate::branches;
use crate::client::{Client, Verbatim, complete, encoded};
use crate::show::{self, ago, plain, short_id};

#[derive(Args)]
pub struct TakeOptions {
    session: String,
    /// [default: the present state]
    checkpoint: Option<String>,
    /// A name, which then stands for its id
    #[arg(long)]
    name: Option<String>,
}

#[derive(Args)]
pub struct ListOptions {
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
    /// Delete this snapshot instead
    #[arg(short, long, value_name = "SNAPSHOT", conflicts_with = "quiet")]
    delete: Option<String>,
}

/// Newest first.
fn all(client: &Client) -> Result<Vec<Verbatim<Snapshot>>> {
    let mut snapshots = Vec::new();
    for number in 1.. {
        let Page::<Verbatim<Snapshot>> { items, pagination } =
            client.get(&format!("{}?page={number}&pageSize={MAX_PAGE_SIZE}", paths::SNAPSHOTS))?;
        snapshots.extend(items);
        if !pagination.has_next_page {
            break;
        }
    }
    Ok(snapshots)
}

/// The id of the snapshot that has this name, or whose id begins so.
fn find(client: &Client, name: &str) -> Result<String> {
    let snapshots: Vec<_> = all(client)?.into_iter().map(|snapshot| snapshot.parsed).collect();
    match snapshots.iter().find(|snapshot| snapshot.name.as_deref() == Some(name)) {
        Some(named) => Ok(named.id.to_string()),
        None => complete("snapshot", name, snapshots.iter().map(|snapshot| snapshot.id)),
    }
}

/// Completes the start of a snapshot's id, as the list shows it. The daemon finds anything else by itself.
pub fn completed(client: &Client, name: String) -> String {
    let may_be_id = name.len() >= 4 && name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    may_be_id.then(|| find(client, &name).ok()).flatten().unwrap_or(name)
}

/// Whether the daemon takes `source` for a snapshot.
pub fn exists(client: &Client, source: &str) -> bool {
    describe(client, source).is_ok()
}

fn describe(client: &Client, id_or_name: &str) -> Result<Snapshot> {
    client.get(&paths::fill(paths::SNAPSHOT, &[&encoded(id_or_name).replace('+', "%20")]))
}

/// The path of the overlay that stands for its sessions' workspace.
pub fn first_path(client: &Client, id_or_name: &str) -> Result<String> {
    let snapshot = describe(client, id_or_name)?;
    Ok(snapshot.paths.first().map_or_else(|| "/".into(), |path| path.to_string_lossy().into_owned()))
}

pub fn take(client: &Client, options: TakeOptions, json: bool) -> Result<()> {
    let session = client.session(&options.session)?;
    let checkpoint_id = options.checkpoint.map(|name| branches::find(&session, &name)).transpose()?;
    let request = SnapshotRequest { name: options.name, checkpoint_id };
    let reply: Verbatim<SessionSnapshot> =
        show::while_waiting("Taking the snapshot", || session.post(paths::SESSION_SNAPSHOTS, &request))?;
    show::outcome(json, &reply, reply.parsed.snapshot_id)
}

pub fn list(client: &Client, options: ListOptions, json: bool) -> Result<()> {
    if let Some(name) = options.delete {
        let id = find(client, &name)?;
        client.delete(&paths::fill(paths::SNAPSHOT, &[&id]))?;
        return show::outcome(
            json,
            &json!({ "snapshot_id": id }),
            format!("Deleted snapshot {}.", short_id(&id)),
        );
    }
    let snapshots = all(client)?;
    if json {
        return show::json(&json!({ "snapshots": snapshots }));
    }
    if options.quiet {
        return snapshots.iter().try_for_each(|snapshot| show::line(snapshot.parsed.id));
    }
    let rows = snapshots.iter().map(|snapshot| row(&snapshot.parsed)).collect();
    show::table(["SNAPSHOT", "NAME", "CREATED", "SESSION", "SIZE", "HOLDS"], rows)
}

fn row(snapshot: &Snapshot) -> [String; 6] {
    let paths = snapshot.paths.iter().map(|path| path.to_string_lossy().into_owned());
    [
        short_id(&snapshot.id.to_string()),
        plain(snapshot.name.as_deref().unwrap_or_default()),
        ago(snapshot.created_at),
        short_id(&snapshot.sandbox_id.to_string()),
        HumanBytes(snapshot.size_bytes).to_string(),
        plain(&Vec::from_iter(snapshot.image.iter().cloned().chain(paths)).join(", ")),
    ]
}
