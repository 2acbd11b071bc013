"""Every use of Triton's private API: Gluon, compiling without a card, and interpreting one kernel correctly."""

import contextlib
import functools
import hashlib
import importlib
import pkgutil
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import ASTSource, make_backend
from triton.errors import TritonError
from triton.runtime import interpreter
from triton.runtime.cache import FileCacheManager, get_cache_manager, triton_key
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, create_function_from_signature
from triton.tools import tensor_descriptor

__all__ = ["FileCacheManager", "OutOfResources", "knobs"]

# A failed compiler pass is a plain RuntimeError.
BUILD_ERRORS = (TritonError, RuntimeError)
# On Hopper, a loop may compute the next left operand into registers that the last product is still reading. Only the
# machine code shows it, so the version has to tell.
OVERWRITES_OPERANDS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)

_GLUON = "triton.experimental.gluon"
# What the Hopper kernels call each part of Gluon, its module, and its spellings from the newest to the oldest.
_GLUON_PARTS = {
    "sync_warps": ("language", "barrier", "thread_barrier"),
    "reinterpret": ("language", "shared_memory_descriptor.reinterpret", "shared_memory_descriptor._reinterpret"),
    "TensorDescriptor": ("nvidia.hopper", "TensorDescriptor"),
    "warp_specialize": ("language", "warp_specialize"),
    "async_copy": ("language.nvidia.ampere", "async_copy"),
    "copy_rows": ("language.nvidia.ampere", "async_copy.async_load", "async_copy.async_copy_global_to_shared"),
    "copy_tile": ("language.nvidia.hopper", "tma.async_load", "tma.async_copy_global_to_shared"),
    "store_tile": ("language.nvidia.hopper", "tma.async_store", "tma.async_copy_shared_to_global"),
    "await_stores": ("language.nvidia.hopper", "tma.store_wait"),
    **{
        name: ("language.nvidia.hopper", name)
        for name in ("fence_async_shared", "mbarrier", "warpgroup_mma", "warpgroup_mma_init", "warpgroup_mma_wait")
    },
}
# The interpreter patches `triton.language` for the whole process while it runs.
_INTERPRETING = threading.Lock()


@functools.cache
def _gluon_spellings() -> dict[str, tuple[str, str] | None]:
    """Each part's module and name in this Triton. Gluon is experimental, and is renamed between releases."""

    def find(module: str, *names: str) -> tuple[str, str] | None:
        for name in names:
            with contextlib.suppress(ImportError, AttributeError):
                pkgutil.resolve_name(f"{_GLUON}.{module}:{name}")
                return f"{_GLUON}.{module}", name
        return None

    return {part: find(*places) for part, places in _GLUON_PARTS.items()}


def gluon_obstacle() -> str | None:
    """Why the Hopper schedules cannot be used with this Triton."""
    missing = [_GLUON_PARTS[part][1] for part, found in _gluon_spellings().items() if found is None]
    return f"the Gluon of Triton {triton.__version__} has no {', '.join(missing)}" if missing else None


def gluon_part(part: str) -> Any:
    found = _gluon_spellings()[part]
    assert found is not None, gluon_obstacle()
    return pkgutil.resolve_name(":".join(found))


def tile_descriptor(
    base: torch.Tensor, shape: tuple[int, int], row_stride: int, tile: tuple[int, int], gluon: bool = True
) -> Any:
    """Describes a matrix of 16-bit values to the TMA unit."""
    if not gluon:
        return tensor_descriptor.TensorDescriptor(base, list(shape), [row_stride, 1], list(tile))
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(min(128, 2 * tile[1]), 16, rank=2)
    return TensorDescriptor(base, list(shape), [row_stride, 1], list(tile), layout)


def pages_descriptor(pages: torch.Tensor, rows: int) -> Any:
    """Describes `[pages, page size, width]` to the TMA unit, which copies 128 bytes of that many rows at a time."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(128, 8 * pages.itemsize, rank=3)
    return TensorDescriptor(pages, list(pages.shape), list(pages.stride()), [1, rows, 128 // pages.itemsize], layout)


def with_base(descriptor: Any, base: torch.Tensor | None) -> Any:
    """A copy, without the checks that the original has passed."""
    copy = object.__new__(type(descriptor))
    vars(copy).update(vars(descriptor), base=base)
    return copy


def cross_compile(function: Any, arch: int, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    """Build `function` as a launch with `arguments` would, specialised the same way."""
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    bound, specialisation, rest = bind(*arguments.values(), **options)
    parsed, signature, constants, attributes = function._pack_args(backend, options, bound, specialisation, rest)
    source_class = ASTSource
    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_class  # type: ignore[no-redef]
    build = getattr(function, "compile", triton.compile)
    return build(source_class(function, signature, constants, attributes), target, vars(parsed))


@functools.cache
def hash_triton_meanwhile() -> None:
    """Every key in Triton's and Inductor's caches holds a digest of Triton's library, which takes over a second."""
    threading.Thread(target=triton_key, name="latentc", daemon=True).start()


def hash_in_order(definitions: Iterable[Any]) -> None:
    """Callees must come first. A function's key takes in the constants of those that Triton has hashed already, so it
    would depend on which kernels ran before, and another process would miss the binary.
    """
    for each in definitions:
        getattr(each, "cache_key", None)


def reassembled(function: Any, older: bool) -> Any:
    """Gives bulk copies their policies. With `older`, takes the assembler that Triton keeps for cards before sm_90.

    Triton 3.9 moves sm_90 to ptxas 13.4, which spills in loops that older releases fit into their registers.
    """
    build = functools.partial(_compile_and_reassemble, older)

    def bind() -> Any:
        made = function.create_binder()
        function.compile = build
        return made

    function.compile, function.device_caches = build, defaultdict(bind)
    return function


def _compile_and_reassemble(older: bool, source: Any, target: Any, options: dict[str, Any], **rest: Any) -> Any:
    arch, own = target.arch, nvidia.get_ptxas(target.arch)
    with contextlib.suppress(RuntimeError):
        arch = 80 if older and nvidia.get_ptxas(80).path != own.path else arch
    if (chosen := nvidia.get_ptxas(arch)).path != own.path:
        options = options | {"ptx_version": nvidia.ptx_get_version(chosen.version)}
    binary = triton.compile(source, target, options, **rest)
    if (ptx := _with_copy_policies(binary.asm["ptx"])) == binary.asm["ptx"] and chosen.path == own.path:
        return binary
    # Triton has no setting for one kernel's assembly or assembler, so its binary is replaced before it is loaded.
    cache = get_cache_manager(hashlib.sha256(f"{binary.hash} {chosen.version} {ptx}".encode()).hexdigest())
    if (path := cache.get_file("reassembled")) is None:
        backend = make_backend(GPUTarget("cuda", arch, 32))
        path = cache.put(backend.make_cubin(ptx, {}, binary.metadata, target.arch), "reassembled")
    binary.kernel = binary.asm["cubin"] = Path(path).read_bytes()
    binary.asm["ptx"] = ptx
    return binary


def _with_copy_policies(ptx: str) -> str:
    """A comment names the register that holds the cache policy of the bulk copies up to the next label or comment."""

    def amend(found: re.Match[str]) -> str:
        return re.sub(r"(cp\.async\.bulk\.tensor\S+::bytes) (.*);", rf"\1.L2::cache_hint \2, {found[1]};", found[0])

    return re.sub(r"// policy of bulk copies: (%\w+).*?(?=\n\$L__BB|// policy of|\Z)", amend, ptx, flags=re.DOTALL)


def builder_for_launch() -> Any:
    """Like `cross_compile`, and it also builds the C stub that launches the kernel. It may run on any thread."""
    stub = triton.runtime.driver.active.launcher_cls

    def build(*args: Any) -> None:
        binary = cross_compile(*args)
        stub(binary.src, binary.metadata)

    return build


def interpret(function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if gluon_obstacle() is None:
        # Gluon copies Triton's builtins when it is first imported, which must not happen while they are patched.
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
    with _INTERPRETING, _mended_interpreter(tensors), np.errstate(all="ignore"):
        interpreter.GridExecutor(_rewritten(function.fn), list(arguments), grid)(*arguments.values())


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _mended_interpreter(tensors: list[torch.Tensor]) -> Iterator[None]:
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw
    patch_language, to_tensor = interpreter._patch_lang, interpreter.interpreter_semantic.to_tensor
    extents = np.array([_extent(tensor) for tensor in tensors if tensor.numel()], np.uint64).reshape(-1, 2)

    def exact_cast(self: Any, source: Any, kind: Any) -> Any:
        # The interpreter holds bf16 as raw integers, and truncates where a card rounds.
        if tl.bfloat16 not in (source.dtype.scalar, kind.scalar):
            return cast(self, source, kind)
        if source.dtype.scalar == tl.bfloat16:
            widened = (source.data.astype(np.uint32) << 16).view(np.float32)
            return cast(self, interpreter.TensorHandle(widened, tl.float32), kind)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def exact_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, exact_cast(self, a, tl.float32), exact_cast(self, b, tl.float32), *rest)

    def checked(access: Any, pointer_at: int, mask_at: int) -> Any:
        def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A broadcast comparison is held as integers, which Triton 3.9 refuses as a mask.
            mask = interpreter.TensorHandle(args[mask_at].data.astype(bool), tl.int1)
            if not _rows_lie_within(args[pointer_at].data, mask.data, extents):
                raise IndexError("a kernel reached outside its tensors")
            return access(self, *args[:mask_at], mask, *args[mask_at + 1 :], **kwargs)

        return guarded

    def patch_language_for_loops(function: Any) -> Any:
        # Triton 3.6 calls int() on an array, which numpy 2.4 refuses; and a loop counter must be a tensor.
        scope = patch_language(function)
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl, "range", lambda *bounds, **_: map(interpreter._implicit_cvt, range(*bounds)))
        # `tl.sum` and its kin were defined outside the interpreter, and reach the builtins through `core`.
        interpreter._patch_builtin(tl.core, interpreter.interpreter_builder, scope)
        interpreter._patch_lang_core(tl.core, scope)
        return scope

    def assigned(value: Any, *args: Any, **kwargs: Any) -> Any:
        # On a card, an assignment makes tensors of the numbers inside a tuple too.
        if not isinstance(value, tuple):
            return to_tensor(value, *args, **kwargs)
        return getattr(value, "_make", tuple)(assigned(each, *args, **kwargs) for each in value)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(self.fn)(*args, **kwargs)

    with (
        mock.patch.multiple(
            builder,
            cast_impl=exact_cast,
            create_dot=exact_dot,
            create_masked_load=checked(load, 0, 1),
            create_masked_store=checked(store, 0, 2),
            create_atomic_rmw=checked(atomic, 1, 3),
        ),
        mock.patch.object(interpreter, "_patch_lang", patch_language_for_loops),
        mock.patch.object(interpreter.interpreter_semantic, "to_tensor", assigned),
        mock.patch.object(JITFunction, "__call__", call),
    ):
        yield


def _rows_lie_within(addresses: Any, mask: Any, extents: Any) -> bool:
    """Whether each row of a tile stays inside one tensor. The rows of a tile may come from several."""
    lowest = addresses.min(-1, where=mask, initial=np.iinfo(np.uint64).max, keepdims=True)
    highest = addresses.max(-1, where=mask, initial=0, keepdims=True)
    return bool(((extents[:, 0] <= lowest) & (highest < extents[:, 1])).any(-1).all())


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
