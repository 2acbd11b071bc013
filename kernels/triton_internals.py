"""Every use of Triton's private API: Gluon, compiling without a card, and interpreting one kernel correctly."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, create_function_from_signature

__all__ = ["OutOfResources", "cross_compile", "gluon_imports", "gluon_obstacle", "interpret", "tile_descriptor"]

# The releases whose Gluon the Hopper skeletons build with, and what each calls the barrier among warps.
_GLUON_BARRIERS = {"3.6": "thread_barrier", "3.7": "barrier"}
# The interpreter patches `triton.language` for the whole process while it runs.
_INTERPRETING = threading.Lock()


def gluon_obstacle() -> str | None:
    """Why the Hopper schedules cannot be used with this Triton. Gluon is experimental, and changes between releases."""
    release = ".".join(triton.__version__.split(".")[:2])
    if release in _GLUON_BARRIERS:
        return None
    return f"they are written for the Gluon of Triton {' and '.join(_GLUON_BARRIERS)}, and this is {release}"


def gluon_imports() -> str:
    """Gluon's language goes by the name `tl`, so that the portable skeletons' fragments serve it too."""
    barrier = _GLUON_BARRIERS[".".join(triton.__version__.split(".")[:2])]
    return (
        "from triton.experimental import gluon\n"
        "from triton.experimental.gluon import language as tl\n"
        f"from triton.experimental.gluon.language import {barrier} as sync_warps\n"
        "from triton.experimental.gluon.language.nvidia.ampere import async_copy\n"
        "from triton.experimental.gluon.language.nvidia.hopper import (\n"
        "    fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait,\n"
        ")\n"
    )


def tile_descriptor(base: torch.Tensor, shape: tuple[int, int], row_stride: int, tile: tuple[int, int]) -> Any:
    """Describes a matrix of 16-bit values to the TMA unit."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(min(128, 2 * tile[1]), 16, rank=2)
    return TensorDescriptor(base, list(shape), [row_stride, 1], list(tile), layout)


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
    return triton.compile(source_class(function, signature, constants, attributes), target, vars(parsed))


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
    patch_language = interpreter._patch_lang
    extents = [_extent(tensor) for tensor in tensors if tensor.numel()]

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
            addresses = args[pointer_at].data[args[mask_at].data.astype(bool)]
            if addresses.size and not any(a <= addresses.min() and addresses.max() < b for a, b in extents):
                raise IndexError("a kernel reached outside its tensors")
            return access(self, *args, **kwargs)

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
        mock.patch.object(JITFunction, "__call__", call),
    ):
        yield


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
