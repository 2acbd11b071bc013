"""Clocks, and a way to compile many jobs at once while timing only one at a time."""

import contextlib
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import triton

# A job prepares, yields once, then measures and returns its result.
Job = Generator[None, None, dict[str, Any]]


def capture(call: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    for _ in range(2):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """The median of replays, with the L2 cache flushed before each."""
    return 1e3 * triton.testing.do_bench(graph.replay, warmup=20, rep=100, return_mode="median")


def side_by_side(graphs: dict[str, torch.cuda.CUDAGraph], rounds: int = 5) -> dict[str, float]:
    """Like `replay_microseconds`, but in turns. A card slows as it heats, which would favour whichever went first."""
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            times[name] += triton.testing.do_bench(graph.replay, warmup=5, rep=25, return_mode="all")
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def wall_milliseconds(call: Callable[[], Any], repeats: int) -> float:
    """The median of whole calls, host work included."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def launches(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and microseconds of everything that one call runs on the GPU, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [(event.name, event.device_time) for event in sorted(events, key=lambda event: event.time_range.start)]


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}"


def in_turn(job: Callable[..., Job], arguments: Sequence[tuple[Any, ...]]) -> Iterator[dict[str, Any]]:
    """Runs each job in a process of its own. A job that fails or crashes gives a result with an "error"."""
    spawn = multiprocessing.get_context("spawn")
    workers = []
    for given in arguments:
        ours, theirs = spawn.Pipe()
        workers.append((spawn.Process(target=_work, args=(theirs, job, given)), ours))
        workers[-1][0].start()
        theirs.close()
    failures = [_receive(pipe) for _, pipe in workers]
    for (_, pipe), failure in zip(workers, failures, strict=True):
        if failure is None:
            pipe.send("measure")
        yield failure or _receive(pipe)
    for process, pipe in workers:
        pipe.close()
        process.join(5)
        process.kill()


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "the process crashed"}


def _work(pipe: Connection, job: Callable[..., Job], arguments: tuple[Any, ...]) -> None:
    try:
        with torch.no_grad():
            steps = job(*arguments)
            next(steps)
            torch.cuda.synchronize()
            pipe.send(None)
            pipe.recv()
            next(steps)
    except StopIteration as finished:
        result = finished.value
    except Exception:
        result = {"error": traceback.format_exc()[-1500:]}
    with contextlib.suppress(RuntimeError):
        torch.cuda.empty_cache()
    pipe.send(result)
    # Tearing down a CUDA context would disturb the next job's timing, so wait for the end.
    with contextlib.suppress(EOFError):
        pipe.recv()
