//! The settings in force, which a reload replaces.

use std::sync::Arc;

use tokio::sync::watch;

use crate::settings::Settings;

#[derive(Clone)]
pub struct LiveSettings(watch::Sender<Arc<Settings>>);

impl LiveSettings {
    pub fn new(settings: Settings) -> Self {
        Self(watch::Sender::new(Arc::new(settings)))
    }

    /// The settings as they are now. It is cheap: ask again for each piece of work.
    pub fn get(&self) -> Arc<Settings> {
        self.0.borrow().clone()
    }

    pub fn replace(&self, settings: Settings) {
        self.0.send_replace(Arc::new(settings));
    }

    /// Tells the subscribers to rebuild what they have made, though no setting has changed.
    pub fn renew(&self) {
        self.0.send_modify(|settings| *settings = Arc::new(Settings::clone(settings)));
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Settings>> {
        self.0.subscribe()
    }
}
