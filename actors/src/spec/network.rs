//! Decides between the host's network, a bare loopback, and a private network with a policy.

use execd_api::network::NetworkPolicy;
use execd_network::Policy;

use super::{RequestError, SessionSpec};

impl SessionSpec {
    /// Applies a request's `share_net` and `network`. With neither, the spec keeps what it has.
    pub(super) fn choose_network(
        &mut self,
        share_net: Option<bool>,
        network: Option<&NetworkPolicy>,
    ) -> Result<(), RequestError> {
        match (share_net, network) {
            (None, None) => {}
            (Some(true), Some(_)) => {
                let cause = "`network` cannot go with `share_net: true`: no policy binds the host's network";
                return Err(RequestError::Invalid(cause.into()));
            }
            (_, Some(policy)) => {
                let policy =
                    Policy::parse(policy).map_err(|error| RequestError::Invalid(error.to_string()))?;
                self.share_net = false;
                self.network = Some(policy.describe());
            }
            (Some(share_net), None) => {
                self.share_net = share_net;
                self.network = None;
            }
        }
        Ok(())
    }
}
