// The official JavaScript SDK's commands, shell sessions and metrics, unchanged. test_javascript.py runs this.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";

import { Sandbox } from "@alibaba-group/opensandbox";

const { DAEMON_ADDRESS: domain, DAEMON_TOKEN: apiKey } = process.env;
assert.ok(domain, "THERE IS NO DAEMON: run these tests with `make test`");

function withSandbox(name, body) {
  test(name, async () => {
    const sandbox = await Sandbox.connect({ sandboxId: "local", connectionConfig: { domain, apiKey } });
    try {
      await body(sandbox);
    } finally {
      await sandbox.close();
    }
  });
}

const joined = (lines) => lines.map((line) => line.text).join("");

withSandbox("output, options and exit codes", async ({ commands }) => {
  const options = { workingDirectory: "/usr", envs: { A: "é" }, uid: 4321 };
  const run = await commands.run("echo $PWD $A $(id -u); echo; echo oops >&2", options);
  assert.deepEqual([run.exitCode, joined(run.logs.stdout), joined(run.logs.stderr)], [0, "/usr é 4321\n\n", "oops\n"]);
  assert.equal((await commands.run("exit 3")).exitCode, 3);
  assert.equal((await commands.run("sleep 300", { timeoutSeconds: 0.1 })).exitCode, -1);
  await assert.rejects(commands.run("true", { workingDirectory: "/no/such" }), { statusCode: 400 });
});

withSandbox("an interrupt right after init", async ({ commands }) => {
  const run = await commands.run("sleep 300", {}, { onInit: (init) => commands.interrupt(init.id) });
  assert.deepEqual([run.exitCode, run.error.traceback], [-1, ["signal: terminated"]]);
});

withSandbox("background commands", async ({ commands }) => {
  const { id } = await commands.run("echo one; echo two >&2; exit 7", { background: true });
  while ((await commands.getCommandStatus(id)).running) await setTimeout(10);
  assert.equal((await commands.getCommandStatus(id)).exitCode, 7);
  assert.deepEqual(await commands.getBackgroundCommandLogs(id, 4), { content: "two\n", cursor: 8 });
  assert.deepEqual(await commands.getBackgroundCommandLogs(id, 8), { content: "", cursor: 8 });
});

withSandbox("a session from create to delete", async ({ commands }) => {
  const session = await commands.createSession({ workingDirectory: "/usr" });
  assert.equal((await commands.runInSession(session, "export A=1; exit 3")).exitCode, 3);
  assert.equal((await commands.runInSession(session, "sleep 300", { timeoutSeconds: 0.1 })).exitCode, -1);
  assert.equal(joined((await commands.runInSession(session, "echo $A $PWD")).logs.stdout), "1 /usr\n");
  await commands.deleteSession(session);
  await assert.rejects(commands.deleteSession(session), { statusCode: 404 });
});

withSandbox("metrics", async (sandbox) => {
  const metrics = await sandbox.getMetrics();
  assert.ok(metrics.cpuCount >= 1 && metrics.memoryUsedMiB > 0, JSON.stringify(metrics));
  assert.ok(metrics.memoryTotalMiB > metrics.memoryUsedMiB);
});
