//! The image that a session has as its root.

use std::fmt;
use std::sync::Arc;

use execd_api::images::{ImageRequest, RegistryAuth};
use execd_images::Image;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct SessionImage {
    /// As the request named it.
    pub uri: String,
    /// The image's id in the store. The name may have moved to another image by the next restart.
    id: Option<String>,
    /// Kept only until the image has been found.
    #[serde(skip)]
    auth: Option<RegistryAuth>,
    /// Keeps its layers in the store.
    #[serde(skip)]
    stored: Option<Arc<Image>>,
}

impl SessionImage {
    /// An image that `Sessions::create` will find or pull.
    pub fn requested(request: &ImageRequest) -> Self {
        Self { uri: request.uri().into(), id: None, auth: request.auth().cloned(), stored: None }
    }

    pub fn resolved(uri: String, image: Arc<Image>) -> Self {
        Self { uri, id: Some(image.id().into()), auth: None, stored: Some(image) }
    }

    pub(crate) fn auth(&self) -> Option<&RegistryAuth> {
        self.auth.as_ref()
    }

    /// Absent before the create, and for a retained session whose image is missing from the store.
    pub fn stored(&self) -> Option<&Arc<Image>> {
        self.stored.as_ref()
    }

    /// Finds the image again, for a session that was read from disk. Returns whether it is there.
    pub(crate) fn pin(&mut self, store: &execd_images::Store) -> bool {
        self.stored = self.id.as_deref().and_then(|id| store.get(id));
        self.stored.is_some()
    }
}

impl fmt::Debug for SessionImage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}", self.uri)
    }
}
