//! A session's private network, and changes to its policy.

use std::sync::Arc;

use execd_api::network::{Denial, NetworkPolicy};
use execd_network::{Change, Network, Policy, UpdateError};

use super::shared::Shared;
use super::{Session, Status};
use crate::error::Error;
use crate::pool::ReadySandbox;
use crate::spec::SessionSpec;

/// The network of a new session, if it has a policy.
pub async fn start(
    shared: &Shared,
    spec: &SessionSpec,
    built: &mut ReadySandbox,
) -> Result<Option<Arc<Network>>, UpdateError> {
    let Some(policy) = &spec.network else { return Ok(None) };
    let network = Network::new(Policy::parse(policy)?, shared.settings.clone());
    attach(&network, built).await?;
    Ok(Some(Arc::new(network)))
}

pub async fn attach(network: &Network, built: &mut ReadySandbox) -> Result<(), UpdateError> {
    let sandbox = built.launcher.executor();
    let sockets = built.relay.take().expect("the plan of a session with a policy has a name server");
    network.attach(sandbox.clone(), sockets, sandbox.gone()).await
}

impl Session {
    fn network(&self) -> Result<&Network, Error> {
        self.0.network.as_deref().ok_or_else(|| match self.spec().network {
            // It was found on disk.
            Some(_) => self.has_ended(),
            None => Error::Invalid("the session has no policy; give `network` on create or fork".into()),
        })
    }

    /// The policy as it is now.
    pub fn network_policy(&self) -> Result<NetworkPolicy, Error> {
        self.network().map(Network::policy)
    }

    /// Returns the new policy. `drop_established` cuts the connections that it does not allow.
    pub async fn change_network(
        &self,
        change: Change,
        drop_established: bool,
    ) -> Result<NetworkPolicy, Error> {
        let network = self.network()?;
        if self.summary().status != Status::Active {
            return Err(self.has_ended());
        }
        Ok(network.update(change, drop_established).await?)
    }

    /// The recent refusals, oldest first.
    pub fn network_denials(&self) -> Result<Vec<Denial>, Error> {
        self.network().map(Network::denials)
    }

    /// The spec with the policy as it is now, which is what a fork inherits.
    pub fn present_spec(&self) -> SessionSpec {
        SessionSpec { network: self.network_policy().ok(), ..self.spec().clone() }
    }
}
