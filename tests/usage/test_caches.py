"""The caches on disk: Triton's binaries and Inductor's graphs."""

import dataclasses
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from triton import knobs
from triton.runtime.cache import FileCacheManager, get_cache_manager

from latentc.ir import CacheSlots
from latentc.kernels import binary_cache, launchers
from latentc.kernels.source import generate
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from tests.cases import attention_case

SLOTS = CacheSlots(positions=torch.tensor([[1, 2], [0, 3]]), offsets=[], capacity=4)
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hits(monkeypatch):
    """For each build, whether it came from the cache."""
    seen = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda *, cache_hit, **_: seen.append(cache_hit))
    return seen


def build():
    compiler = launchers.CrossCompiler(TARGETS[90])
    run_with(SLOTS, compiler)
    return compiler.binaries[0].kernel


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damaged_file_is_built_again(damage, folder, hits):
    whole = build()
    for pattern in ("*.cubin", "*.cubin.sha256", "__grp__*.json", "[!_]*.json"):
        (path,) = folder.glob(f"*/{pattern}")
        DAMAGE[damage](path)
        assert build() == whole
        assert build() == whole and hits[-1]
    assert hits[:3] == [False, False, True]


def test_a_read_only_folder_is_read_and_new_kernels_go_elsewhere(folder, hits, monkeypatch):
    whole, put = build(), FileCacheManager.put

    def put_unless_there(self, *args, **kwargs):
        # Permissions do not stop root, so this stands in for a read-only mount.
        if Path(self.cache_dir).is_relative_to(folder):
            raise OSError(errno.EROFS, "Read-only file system")
        return put(self, *args, **kwargs)

    monkeypatch.setattr(FileCacheManager, "put", put_unless_there)
    assert build() == whole and hits == [False, True]
    DAMAGE["truncated"](next(folder.glob("*/*.cubin")))
    with pytest.warns(UserWarning, match="cannot write to Triton's cache .*Read-only.*TRITON_CACHE_DIR"):
        assert build() == whole


def test_a_folder_that_cannot_be_made(folder):
    folder.touch()
    with pytest.warns(UserWarning, match="cannot write to Triton's cache"):
        assert build().startswith(b"\x7fELF")


def test_a_manager_of_the_users_stays(monkeypatch):
    monkeypatch.setattr(knobs.cache, "manager_class", FileCacheManager)
    with binary_cache.in_use():
        assert knobs.cache.manager_class is FileCacheManager
    assert knobs.cache.manager_class is FileCacheManager


def test_other_kernels_keep_tritons_manager_and_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    with binary_cache.in_use(), ThreadPoolExecutor(1) as other_thread:
        theirs = other_thread.submit(get_cache_manager, "ab").result()
    assert type(theirs) is FileCacheManager and Path(theirs.cache_dir).is_relative_to(tmp_path / "home")
    build()
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.cubin")] == ["inductor"]
    assert knobs.cache.manager_class is None and "TRITON_CACHE_DIR" not in os.environ


@pytest.mark.slow
def test_processes_that_fill_one_cache_at_once(folder, hits):
    script = """
import hashlib, multiprocessing, os
from tests.usage.test_caches import build

def race():
    start.wait()
    os.write(1, hashlib.sha256(build()).hexdigest().encode() + b" ")

context = multiprocessing.get_context("fork")
start, processes = context.Barrier(3), [context.Process(target=race) for _ in range(3)]
[process.start() for process in processes]
[process.join() for process in processes]
"""
    root = Path(__file__).parents[2]
    digests = subprocess.run(
        [sys.executable, "-c", script], cwd=root, stdout=subprocess.PIPE, check=True
    ).stdout.split()
    assert digests == [next(folder.glob("*/*.cubin.sha256")).read_bytes()] * 3
    build()
    assert hits == [True]


def kernel_keys(heads):
    recorder = launchers.RecordingLauncher(TARGETS[90])
    run_with(attention_case(heads=heads, latent=512, rope=64, dtype=torch.bfloat16, oracle=False)[0], recorder)
    return [launch.kernel.function.cache_key for launch in recorder.launches]


def test_a_kernels_key_does_not_depend_on_the_kernels_before_it():
    kernel_keys(64)
    script = "from tests.usage.test_caches import kernel_keys; print(*kernel_keys(16))"
    alone = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert alone.split() == kernel_keys(16)


def test_a_changed_kernel_is_another_binary(folder, hits, monkeypatch):
    def upgraded(spec, parameters):
        kernel = generate(spec, parameters)
        return dataclasses.replace(kernel, entry=kernel.entry + "    tl.debug_barrier()\n")

    old = build()
    monkeypatch.setattr(launchers, "generate", upgraded)
    assert build() != old and hits == [False, False]


@pytest.mark.gpu
def test_a_card_runs_a_kernel_whose_binary_was_truncated(folder, hits):
    op = dataclasses.replace(SLOTS, positions=SLOTS.positions.cuda())
    for _ in range(2):
        generate.cache_clear()
        assert run_with(op, launchers.CardLauncher(op.device)).tolist() == [[[1, 2], [4, 7]]]
        DAMAGE["truncated"](next(folder.glob("*/*.cubin")))
    assert hits == [False, False]


def test_inductors_cache_hits_until_an_op_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def release(schema, function):
        """Installs one release of an op, and calls it through a fresh compilation."""
        with torch.library._scoped_library("latentc", "FRAGMENT") as library:
            library.define(f"subtract({schema}) -> Tensor")
            library.impl("subtract", function, "CompositeExplicitAutograd")
            torch.library.register_fake("latentc::subtract", lambda x, y: torch.empty_like(x), lib=library)
            torch.compiler.reset()
            counters.clear()
            call = torch.compile(lambda a, b: torch.ops.latentc.subtract(a=a, b=b), backend="latentc")
            return call(torch.tensor([5.0]), torch.tensor([3.0])).item(), counters["inductor"]["fxgraph_cache_hit"]

    assert release("Tensor a, Tensor b", lambda a, b: a - b) == (2, 0)
    assert release("Tensor a, Tensor b", lambda a, b: a - b) == (2, 1)
    assert release("Tensor b, Tensor a", lambda b, a: a - b) == (2, 0)
