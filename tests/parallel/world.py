"""Runs a test's body on real processes, joined on loopback. One set of processes serves all the tests."""

import atexit
import datetime
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

# Seconds until a test is taken to hang.
PATIENCE = 300


def on_ranks(*counts, gpu=False):
    """The test gets a `mesh` of each size. With `gpu`, it also runs on two ranks that share one card."""
    cases = [pytest.param((count, "cpu"), id=f"{count} ranks") for count in counts]
    cases += [pytest.param((2, "cuda"), id="2 ranks on one card", marks=pytest.mark.gpu)] * gpu
    return _on_meshes(cases)


def on_default_mesh(device_type):
    """The test gets a `mesh` of one rank from `init_device_mesh` alone, so torch picks the backend."""
    marks = [pytest.mark.gpu] * (device_type == "cuda")
    return _on_meshes([pytest.param((1, device_type, None), id=device_type, marks=marks)])


def _on_meshes(cases):
    def decorate(body):
        @functools.wraps(body)
        def test(mesh, **parameters):
            _world_of(*mesh).run(body, parameters)

        return pytest.mark.parametrize("mesh", cases)(test)

    return decorate


class _World:
    def __init__(self, size, device_type, backend):
        # A fork server imports everything once, but a process that will use CUDA has to start afresh.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["latentc", "torch._dynamo", "tests.parallel.models"])
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(
                context.Process(target=_serve, args=(theirs, self.folder.name, rank, size, device_type, backend))
            )
            self.processes[-1].start()
            theirs.close()

    def run(self, body, parameters):
        for pipe in self.pipes:
            pipe.send((body.__module__, body.__name__, parameters))
        pending, skipped = list(self.pipes), None
        while pending:
            ready = wait(pending, PATIENCE)
            try:
                outcome, message = ready[0].recv() if ready else ("failed", "a rank hangs")
            except EOFError:
                outcome, message = "failed", "a rank crashed"
            if outcome == "failed":
                # The other ranks may be waiting in a collective, so the next test gets new ones.
                self.close()
                pytest.fail(message, pytrace=False)
            skipped = skipped or message
            pending.remove(ready[0])
        if skipped:
            pytest.skip(skipped)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self.folder.cleanup()


_worlds = {}


def _world_of(size, device_type, backend="gloo"):
    world = _worlds.get((size, device_type, backend))
    if world is None or not world.processes:
        world = _worlds[size, device_type, backend] = _World(size, device_type, backend)
        atexit.register(world.close)
    return world


def _join(folder, rank, size, device_type, backend):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    if backend is None:
        # Any free port will do, since no other rank has to find it.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", NCCL_SOCKET_IFNAME="lo")
        return init_device_mesh(device_type, (size,))
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=timeout)
    return DeviceMesh.from_group(dist.group.WORLD, device_type, mesh_dim_names=("tp",))


def _serve(pipe, *place):
    faulthandler.enable()
    torch.set_num_threads(1)
    mesh = _join(*place)
    while True:
        try:
            module, name, parameters = pipe.recv()
        except EOFError:
            return
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            with torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
                inspect.unwrap(getattr(importlib.import_module(module), name))(mesh, **parameters)
            pipe.send(("passed", None))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", skip.msg))
        except (Exception, pytest.fail.Exception):
            pipe.send(("failed", f"on rank {mesh.get_rank()}:\n{traceback.format_exc()}"))
