import asyncio
import inspect
import signal

import gymnasium as gym
import pytest

import bellwire
from bellwire import Box, Discrete, Trajectory
from helpers import invalid, refused

SPACES = Box(shape=(2,)), Discrete(2)


@pytest.mark.parametrize("name", ["Client", "Run", "Agents", "Agent"])
def test_the_blocking_and_the_asyncio_classes_have_the_same_calls(name):
    blocking, waiting = (
        {
            call: callable(member) and inspect.signature(member)
            for call, member in inspect.getmembers(kind)
            if call[0] != "_"
        }
        for kind in (getattr(bellwire, name), getattr(bellwire, f"Async{name}"))
    )
    assert blocking == waiting


def test_many_tasks_step_upload_and_ask_on_one_loop(server):
    async def simulate(run, pay):
        async with run.agent() as agent:
            await agent.reset([0, 0])
            with invalid("is nan"):
                await agent.step([0, float("nan")], 0)
            await agent.step([0, 1], pay)
            assert await agent.step([1, 1], pay, terminated=True) is None

    async def main():
        async with bellwire.connect_async(server.address) as client:
            run = await client.create_run("tasks", *SPACES, learning="manual")
            await asyncio.gather(*(simulate(run, pay) for pay in range(100)))
            await run.send(Trajectory([[0, 0], [1, 1]], [1], [-5], True, [-1]))
            assert sorted(each.total_reward for each in await run.episodes()) == [-5, *range(0, 200, 2)]
            assert (await run.update()).version == (await run.values([[0, 0]])).version == 1
            await client.delete_run("tasks")

            env = gym.make_vec("CartPole-v1", 4)
            run = await client.create_run("tasks", env.single_observation_space, env.single_action_space)
            assert (await run.play(env, episodes=8)).steps == (await run.info()).steps
            await client.delete_run("tasks")

    asyncio.run(main())


def test_a_task_goes_on_after_a_cancelled_step_and_after_a_crash(own_server):
    async def main():
        async with bellwire.connect_async(own_server.address) as client:
            run = await client.create_run("a", *SPACES)
            async with run.agent() as agent:
                await agent.reset([0, 0])
                own_server.process.send_signal(signal.SIGSTOP)
                stuck = asyncio.create_task(agent.step([0, 0], 1))
                await asyncio.sleep(0.05)
                with refused("FAILED_PRECONDITION", "already in a step"):
                    await agent.step([0, 0], 1)
                stuck.cancel()
                own_server.process.send_signal(signal.SIGCONT)
                await asyncio.wait([stuck])
                assert await agent.step([0, 0], 1) in (0, 1)
                own_server.stop(signal.SIGKILL)
                action, _ = await asyncio.gather(agent.step([0, 0], 1), asyncio.to_thread(own_server.start))
                assert action in (0, 1)
                await agent.step([0, 0], 1)
            # The step across the crash is for an episode that the server had forgotten.
            info = await run.info()
            assert (info.steps, info.dropped) == (2, 1)

    asyncio.run(main())


def test_closing_during_a_step_lets_it_finish(server, new_run):
    async def main(name):
        async with bellwire.connect_async(server.address) as client:
            async with (await client.run(name)).agent() as agent:
                await agent.reset([0, 0])
                step = asyncio.create_task(agent.step([0, 0], 1))
                await asyncio.sleep(0)
            return await asyncio.wait_for(step, 10)

    assert asyncio.run(main(new_run().name)) in (0, 1)


def test_connecting_outside_a_loop_says_what_to_do():
    with refused("FAILED_PRECONDITION", "inside a coroutine"):
        bellwire.connect_async()
