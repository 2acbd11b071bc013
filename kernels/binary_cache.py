"""Triton's cache of binaries, made to survive damaged files and a folder that cannot be written, for our kernels."""

import atexit
import contextlib
import contextvars
import functools
import hashlib
import json
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..ir.torch_internals import triton_folder
from .triton_internals import FileCacheManager, knobs

_DIGEST = ".sha256"
_card: contextvars.ContextVar[int | None] = contextvars.ContextVar("latentc_building_for", default=None)
_users: list[int] = []
_lock = threading.Lock()


@contextlib.contextmanager
def in_use(card: int = 0) -> Iterator[None]:
    """For what this thread builds in the block. A manager that the user has set stays.

    Triton has no setting for one kernel, so other threads meet `_manager` meanwhile, which gives them Triton's own.
    """
    with _lock:
        _users.append(card)
        if knobs.cache.manager_class is None:
            knobs.cache.manager_class = _manager
    outer = _card.set(card)
    try:
        yield
    finally:
        _card.reset(outer)
        with _lock:
            _users.pop()
            if not _users and knobs.cache.manager_class is _manager:
                del knobs.cache.manager_class


def _manager(key: str, override: bool = False, dump: bool = False) -> Any:
    card = _card.get()
    return FileCacheManager(key, override, dump) if card is None or override or dump else BinaryCache(key, card)


class BinaryCache(FileCacheManager):
    """One entry. Triton renames each file into place, so concurrent processes need no lock."""

    def __init__(self, key: str, card: int) -> None:
        self.key, self._folder = key, triton_folder(card)
        try:
            self._open(Path(self._folder))
        except OSError as error:
            self._open(_temporary_folder(self._folder, error.strerror))

    def has_file(self, filename: str) -> bool:
        return _is_whole(Path(self.cache_dir, filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        if not self.has_file(listing := f"__grp__{filename}"):
            return None
        # Triton would hand over a group with files missing, and then fail on it.
        paths = json.loads(Path(self.cache_dir, listing).read_bytes()).get("child_paths") or {}
        return paths if all(_is_whole(Path(path)) for path in paths.values()) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return self._put(content, filename)
        except OSError as error:
            self._open(_temporary_folder(self._folder, error.strerror))
            return self._put(content, filename)

    def _put(self, content: bytes, filename: str) -> str:
        if not filename.endswith(".json"):
            super().put(_digest(content), filename + _DIGEST)
        return super().put(content, filename)

    def _open(self, folder: Path) -> None:
        (folder / self.key).mkdir(parents=True, exist_ok=True)
        self.cache_dir, self.lock_path = str(folder / self.key), str(folder / self.key / "lock")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _is_whole(path: Path) -> bool:
    """JSON has no digest, because Inductor rewrites the paths in it. Nor has what another manager wrote."""
    digest = path.with_name(path.name + _DIGEST)
    try:
        content = path.read_bytes()
        if path.suffix == ".json":
            return isinstance(json.loads(content), dict)
        return digest.read_bytes() == _digest(content) if digest.exists() else bool(content)
    except (OSError, ValueError):
        return False


@functools.cache
def _temporary_folder(instead_of: str, reason: str | None) -> Path:
    warnings.warn(
        f"latentc cannot write to Triton's cache {instead_of!r} ({reason}), so new kernels last for this process only. "
        "Set TRITON_CACHE_DIR to keep them.",
        stacklevel=1,
    )
    folder = tempfile.mkdtemp(prefix="latentc_kernels_")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
