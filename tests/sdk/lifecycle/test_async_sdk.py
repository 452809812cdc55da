"""The asynchronous Python SDK, which sends some requests together."""

import asyncio
from datetime import timedelta

from code_support import PATIENCE
from opensandbox import (
    AcquirePolicy,
    InMemoryAsyncPoolStateStore,
    PoolCreationSpec,
    Sandbox,
    SandboxManager,
    SandboxPoolAsync,
)
from opensandbox.models.execd import ExecutionHandlers
from opensandbox.models.sandboxes import NetworkRule, SandboxFilter

from .conftest import output


def run(work):
    return asyncio.run(asyncio.wait_for(work, PATIENCE))


def test_rollouts_start_together_from_a_snapshot(server):
    image = server.image("busybox")

    async def roll_out(snapshot, index):
        options = {"snapshot_id": snapshot.id, "metadata": {"kind": "rollout"}}
        async with await Sandbox.create(**options, connection_config=server.async_config()) as sandbox:
            return output(await sandbox.commands.run(f"echo {index} >>/log; cat /log"))

    async def main():
        async with await Sandbox.create(image, connection_config=server.async_config()) as sandbox:
            await sandbox.files.write_file("/log", "base\n")
            snapshot = await sandbox.create_snapshot()
        logs = await asyncio.gather(*(roll_out(snapshot, index) for index in range(4)))
        assert logs == [f"base\n{index}\n" for index in range(4)]
        async with await SandboxManager.create(server.async_config()) as manager:
            page = await manager.list_sandbox_infos(SandboxFilter(metadata={"kind": "rollout"}))
            await asyncio.gather(*(manager.kill_sandbox(info.id) for info in page.sandbox_infos))
            await manager.delete_snapshot(snapshot.id)
        assert [each["id"] for each in server.sandboxes()] == [sandbox.id]

    run(main())


def test_interrupt_policy_pause_and_resume(server):
    image = server.image("busybox")

    async def main():
        async with await Sandbox.create(image, connection_config=server.async_config()) as sandbox:

            async def interrupt(init):
                await sandbox.commands.interrupt(init.id)

            stopped = await sandbox.commands.run("sleep 600", handlers=ExecutionHandlers(on_init=interrupt))
            assert stopped.error.traceback == ["signal: terminated"]
            rule = NetworkRule(action="deny", target="site.test")
            await sandbox.patch_egress_rules([rule])
            await sandbox.pause()
        async with await Sandbox.resume(sandbox.id, connection_config=server.async_config()) as sandbox:
            assert (await sandbox.get_egress_policy()).egress == [rule]
            assert output(await sandbox.commands.run("echo awake")) == "awake\n"

    run(main())


def test_the_pool_keeps_sandboxes(server):
    spec = PoolCreationSpec(image=server.image("busybox"), env={"FROM": "the pool"})

    async def main():
        pool = SandboxPoolAsync(
            pool_name="async",
            max_idle=1,
            state_store=InMemoryAsyncPoolStateStore(),
            connection_config=server.async_config(),
            creation_spec=spec,
        )
        await pool.start()
        try:
            while (await pool.snapshot()).idle_count == 0:
                await asyncio.sleep(0.02)
            async with await pool.acquire(timedelta(minutes=5), AcquirePolicy.FAIL_FAST) as sandbox:
                assert output(await sandbox.commands.run("echo $FROM")) == "the pool\n"
        finally:
            await pool.shutdown()

    run(main())
