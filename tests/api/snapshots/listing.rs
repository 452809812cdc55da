//! `/v1/snapshots`.

use serde_json::{Value, json};

use super::{count, start_from, take};
use crate::support::{Daemon, eventually};

#[test]
fn snapshots_are_listed_in_pages_filtered_and_deleted() {
    let daemon = Daemon::start();
    let (first, second) = (daemon.session("echo 1 >f").0, daemon.session("echo 2 >f").0);
    let ids = [
        take(&first, json!({ "name": "a b" })),
        take(&first, json!({})),
        take(&second, json!({ "name": "a b" })),
    ];
    let list = |query: &str| daemon.get(&format!("/v1/snapshots?{query}")).json(200);
    let listed = |query: &str| {
        let position = |item: &Value| ids.iter().position(|id| item["id"] == *id).unwrap();
        list(query)["items"].as_array().unwrap().iter().map(position).collect::<Vec<_>>()
    };
    let of_first = format!("sandboxId={}", first.created["session_id"].as_str().unwrap());
    assert_eq!(listed(""), [2, 1, 0]);
    assert_eq!(listed(&of_first), [1, 0]);
    assert_eq!(listed(&format!("{of_first}&name=a%20b&state=Failed&state=Ready")), [0]);
    assert!(listed("state=Creating").is_empty() && listed("sandboxId=x").is_empty());
    assert_eq!(listed("pageSize=2&page=2"), [0]);
    let pagination =
        json!({ "page": 1, "pageSize": 2, "totalItems": 3, "totalPages": 2, "hasNextPage": true });
    assert_eq!(list("pageSize=2")["pagination"], pagination);
    daemon.get("/v1/snapshots?state=Asleep").assert_error(400, "INVALID_REQUEST_BODY", "Asleep");
    daemon.get("/v1/snapshots?page=0").assert_error(400, "INVALID_REQUEST_BODY", "page");

    let unnamed = daemon.get(&format!("/v1/snapshots/{}", ids[1])).json(200);
    assert_eq!(unnamed, list("")["items"][1]);
    assert!(unnamed.as_object().unwrap().values().all(|value| !value.is_null()), "{unnamed}");
    assert!(daemon.get("/metrics/prometheus").text().contains("execd_images{kind=\"snapshot\"} 3\n"));

    for content in ["2\n", "1\n"] {
        let session = start_from(&daemon, "a b");
        assert_eq!(session.ok("cat f"), content);
        session.delete("").json(200);
        assert_eq!(daemon.delete("/v1/snapshots/a%20b").status, 204);
    }
    daemon.delete("/v1/snapshots/a%20b").assert_error(404, "SNAPSHOT_NOT_FOUND", "a b");
    // The second create fills the pool, which must not keep the layers.
    (0..3).for_each(|_| drop(start_from(&daemon, &ids[1]).delete("").json(200)));
    assert_eq!(daemon.delete(&format!("/v1/snapshots/{}", ids[1])).status, 204);
    eventually("the layers are gone", || count(&daemon, "frozen") + count(&daemon, "images/records") == 0);
}
