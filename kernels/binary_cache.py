"""Triton's cache of binaries, made to survive damaged files and a folder that cannot be written."""

import atexit
import functools
import hashlib
import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

_DIGEST = ".sha256"


class BinaryCache(FileCacheManager):
    """One entry. Triton renames each file into place, so concurrent processes need no lock."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError as error:
            self._move(error)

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
            self._move(error)
            return self._put(content, filename)

    def _put(self, content: bytes, filename: str) -> str:
        if not filename.endswith(".json"):
            super().put(_digest(content), filename + _DIGEST)
        return super().put(content, filename)

    def _move(self, error: OSError) -> None:
        folder = _temporary_folder(knobs.cache.dir, error.strerror) / self.key
        folder.mkdir(parents=True, exist_ok=True)
        self.cache_dir, self.lock_path = str(folder), str(folder / "lock")


def install() -> None:
    """For the whole process, as Triton has no setting per kernel. A manager that the user has set stays."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = BinaryCache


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
