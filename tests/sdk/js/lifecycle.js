// The official JavaScript SDK's sandboxes, unchanged. lifecycle/test_programs.py runs this.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Sandbox, SandboxManager } from "@alibaba-group/opensandbox";

assert.ok(process.env.OPEN_SANDBOX_DOMAIN, "THERE IS NO DAEMON: run these tests with `make test`");

const printed = async ({ commands }, code) => (await commands.run(code)).logs.stdout.map(({ text }) => text).join("");

test("create, use, pause and kill", async () => {
  const networkPolicy = { defaultAction: "deny", egress: [{ action: "allow", target: "a.test" }] };
  const created = await Sandbox.create({ image: "busybox", env: { A: "é" }, networkPolicy });
  await created.files.writeFiles([{ path: "/tmp/a", data: "text\n" }]);
  assert.equal(await printed(created, "cat /tmp/a; echo $A | tee /tmp/b"), "text\né\n");
  await created.patchEgressRules([{ action: "allow", target: "b.test" }]);
  await created.deleteEgressRules(["a.test"]);
  assert.deepEqual((await created.getEgressPolicy()).egress, [{ action: "allow", target: "b.test" }]);
  const { expiresAt } = await created.renew(7200);
  await created.pause();
  const info = await created.getInfo();
  assert.deepEqual([info.status.state, info.expiresAt], ["Paused", expiresAt]);

  const resumed = await created.resume();
  assert.equal(await resumed.files.readFile("/tmp/b"), "é\n");
  await resumed.kill();
  await assert.rejects(resumed.getInfo(), { statusCode: 404 });
  await Promise.all([created.close(), resumed.close()]);
});

test("the manager and snapshots", async () => {
  const manager = SandboxManager.create();
  const original = await Sandbox.create({ image: "busybox", metadata: { "a/b": "c d" } });
  await printed(original, "echo kept >/note");
  const snapshot = await manager.createSnapshot(original.id, { name: "from-js" });
  const restored = await Sandbox.create({ snapshotId: snapshot.id });
  assert.equal(await printed(restored, "cat /note"), "kept\n");

  const ids = ({ items }) => items.map(({ id }) => id);
  assert.deepEqual(ids(await manager.listSandboxInfos({ metadata: { "a/b": "c d" } })), [original.id]);
  assert.equal(ids(await manager.listSandboxInfos({ states: ["Running", "Paused"] })).length, 2);
  assert.deepEqual(ids(await manager.listSnapshots({ sandboxId: original.id })), [snapshot.id]);
  await manager.deleteSnapshot(snapshot.id);
  await Promise.all([original, restored, manager].map((each) => each.close()));
});
