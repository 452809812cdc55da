//! The network that a session on an image has unless it asks for another.

use std::net::TcpListener;

use serde_json::json;

use super::{BASE, each_daemon, load, on_image};
use crate::support::eventually;

#[test]
fn the_default_is_a_private_network_that_allows_everything() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    each_daemon(|daemon| {
        load(daemon, "base", json!({}), &[BASE]);
        let session = on_image(daemon, "base");
        assert_eq!(session.created["share_net"], false);
        assert_eq!(session.created["network"]["defaultAction"], "allow");
        // The host has this port already.
        session.ok(&format!("echo inside >/tmp/page; httpd -p 127.0.0.1:{port} -h /tmp"));
        eventually("its server answers", || session.get(&format!("/proxy/{port}/page")).text() == "inside\n");

        let own = std::fs::read_link("/proc/self/ns/net").unwrap();
        for share_net in [true, false] {
            let session = daemon.create(json!({ "image": "base", "share_net": share_net }));
            assert_eq!(session.ok("readlink /proc/self/ns/net").trim() == own.to_str().unwrap(), share_net);
            assert!(session.created["network"].is_null());
        }
    });
}
