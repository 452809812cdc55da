//! Gives a daemon the image that a create is about to need. The create would pull it, but show no progress.

use anyhow::Result;
use execd_api::images::{ImageList, PullRequest};
use execd_api::paths;
use execd_images::Reference;
use ureq::SendBody;

use super::transfer;
use crate::client::{Client, NoDaemon, encoded};
use crate::show;

fn is_stored(client: &Client, uri: &str) -> Result<bool> {
    let whole = uri.parse::<Reference>()?.to_string();
    let ImageList { images } = client.get(paths::IMAGES)?;
    Ok(images.iter().any(|image| image.uri == whole))
}

pub fn pull_if_missing(client: &Client, uri: &str) -> Result<()> {
    // Only the daemon can tell whether a digest is that of an image with another name.
    if !is_stored(client, uri)? && !uri.contains('@') {
        let request = PullRequest { uri: uri.into(), auth: None };
        transfer::follow(client.submit(paths::PULL_IMAGE, &request)?, false)?;
    }
    Ok(())
}

/// Copies the image from the daemon `source` if that runs and has it.
pub fn copy_or_pull(source: &Client, target: &Client, uri: &str) -> Result<()> {
    uri.parse::<Reference>()?;
    let can_copy = is_stored(source, uri).unwrap_or_else(|error| {
        if !error.is::<NoDaemon>() {
            show::warn(&format!("{uri} will be pulled: {error:#}"));
        }
        false
    });
    if !can_copy {
        return pull_if_missing(target, uri);
    }
    let archive = source.open(&format!("{}?source={}", paths::SAVE_IMAGE, encoded(uri)))?;
    let mut archive = show::progress("copy", None).wrap_read(archive.into_body().into_reader());
    let request = target.request("POST", &format!("{}?uri={}", paths::LOAD_IMAGE, encoded(uri)));
    target.send(request, SendBody::from_reader(&mut archive)).map(drop)
}
