//! `images`, `load`, `save` and `rmi`.

pub mod supply;
mod transfer;

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use execd_api::images::{Image, ImageList};
use execd_api::paths;
use indicatif::HumanBytes;
use serde_json::json;
use ureq::SendBody;

use crate::client::{Client, Verbatim, encoded};
use crate::show::{self, ago, plain};
use crate::{copy, snapshots};

#[derive(Subcommand)]
pub enum Command {
    /// List the stored images
    Images {
        /// Print only their names
        #[arg(short, long)]
        quiet: bool,
    },
    /// Have the daemon fetch images from their registries
    Pull(transfer::PullOptions),
    /// Have the daemon send an image or a snapshot to a registry
    Push(transfer::PushOptions),
    /// Store the images in an OCI archive, or in one from `docker save`
    Load(LoadOptions),
    /// Write an image or a snapshot as an OCI archive
    Save(SaveOptions),
    /// Remove images. Sessions that use them go on
    Rmi {
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
}

#[derive(Args)]
pub struct LoadOptions {
    /// The archive, plain or compressed [default: standard input]
    file: Option<PathBuf>,
    /// The same, as Docker spells it
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    input: Option<PathBuf>,
    /// Give the image this name, besides any that the archive gives it
    #[arg(long, value_name = "IMAGE")]
    name: Option<String>,
}

#[derive(Args)]
pub struct SaveOptions {
    /// An image, or a snapshot's id or name
    source: String,
    /// Write to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Its name in the archive [default: an image's own]
    #[arg(long, value_name = "IMAGE")]
    name: Option<String>,
}

pub fn run(client: &Client, command: Command, json: bool) -> Result<()> {
    match command {
        Command::Images { quiet } => list(client, quiet, json),
        Command::Pull(options) => transfer::pull(client, options, json),
        Command::Push(options) => transfer::push(client, options, json),
        Command::Load(options) => load(client, options, json),
        Command::Save(options) => save(client, options, json),
        Command::Rmi { images } => remove(client, &images, json),
    }
}

/// As many of its digits as Docker shows.
fn short_digest(digest: &str) -> String {
    plain(&digest.trim_start_matches("sha256:").chars().take(12).collect::<String>())
}

fn print_names(list: &ImageList) -> Result<()> {
    list.images.iter().try_for_each(|image| show::line(plain(&image.uri)))
}

fn list(client: &Client, quiet: bool, json: bool) -> Result<()> {
    let list: Verbatim<ImageList> = client.get(paths::IMAGES)?;
    if json {
        return show::json(&list);
    }
    if quiet {
        return print_names(&list.parsed);
    }
    let row = |image: &Image| {
        let size = HumanBytes(image.size_bytes).to_string();
        [plain(&image.uri), short_digest(&image.digest), size, ago(image.last_used_at)]
    };
    show::table(["IMAGE", "DIGEST", "SIZE", "LAST USED"], list.parsed.images.iter().map(row).collect())
}

fn load(client: &Client, options: LoadOptions, json: bool) -> Result<()> {
    let path = options.file.or(options.input).filter(|path| path.as_os_str() != "-");
    let (archive, size): (Box<dyn Read>, _) = match path {
        Some(path) => {
            let file = File::open(&path).with_context(|| format!("cannot read {path:?}"))?;
            let metadata = file.metadata()?;
            ensure!(!metadata.is_dir(), "{path:?} is a directory; pack an OCI layout with `tar -c` first");
            (Box::new(file), metadata.is_file().then_some(metadata.len()))
        }
        None => {
            ensure!(!io::stdin().is_terminal(), "name an archive, or give one on standard input");
            (Box::new(io::stdin()), None)
        }
    };
    let url = format!("{}?uri={}", paths::LOAD_IMAGE, encoded(&options.name.unwrap_or_default()));
    let request = client.request("POST", &url).header("Content-Type", "application/octet-stream");
    let mut archive = show::progress("load", size).wrap_read(archive);
    let list: Verbatim<ImageList> =
        client.parse(client.send(request, SendBody::from_reader(&mut archive))?)?;
    // The bar must be gone before the names are printed.
    drop(archive);
    if json { show::json(&list) } else { print_names(&list.parsed) }
}

fn save(client: &Client, SaveOptions { source, output, name }: SaveOptions, json: bool) -> Result<()> {
    let mut stdout = io::stdout();
    let output = output.filter(|path| path.as_os_str() != "-");
    ensure!(output.is_some() || !stdout.is_terminal(), "an archive is not for a terminal; give --output");
    ensure!(output.is_some() || !json, "an archive is not JSON; give --output");
    let source = snapshots::completed(client, source);
    let query = format!("source={}&uri={}", encoded(&source), encoded(&name.unwrap_or_default()));
    // A snapshot's layers are packed before the reply begins.
    let response =
        show::while_waiting("Preparing", || client.open(&format!("{}?{query}", paths::SAVE_IMAGE)))?;
    let mut archive = show::progress("save", None).wrap_read(response.into_body().into_reader());
    let Some(path) = output else {
        io::copy(&mut archive, &mut stdout).context("the archive is incomplete")?;
        return Ok(stdout.flush()?);
    };
    let bytes = copy::save(archive, &path, None)?;
    let summary = format!("Wrote {} to {}.", HumanBytes(bytes), plain(&path.to_string_lossy()));
    show::outcome(json, &json!({ "bytes": bytes }), summary)
}

/// Goes on past a failure, as `rm` does.
fn remove(client: &Client, images: &[String], json: bool) -> Result<()> {
    let mut removed = Vec::new();
    let mut failures = Vec::new();
    for image in images {
        match client.delete(&format!("{}?uri={}", paths::IMAGES, encoded(image))) {
            Ok(()) => removed.push(image),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    if json {
        show::json(&json!({ "removed": removed }))?;
    }
    failures.dedup();
    if failures.is_empty() { Ok(()) } else { bail!(failures.join("; ")) }
}
