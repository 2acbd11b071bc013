"""Sends each call of an IR op to its kernels or to its reference."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from ..ir import MlaAttention, Moe, Op, Project
from ..ir.op import EXECUTORS, Executor
from ..ir.torch_internals import settle_assembler
from ..kernels.launchers import CardLauncher, InterpretingLauncher, Launcher
from ..kernels.targets import OLDEST_ARCH, target_of
from . import cost, packed
from .comparison import run_compared
from .distributed.experts import run_across_ranks
from .idle_memory import PrefetchBranch
from .launch_plans import UNSUITED, LaunchPlan, run_and_plan, signature

LoweringT = TypeVar("LoweringT", bound=Callable[[Any, Launcher], Any])
LOWERINGS: dict[type[Op], Callable[[Any, Launcher], Any]] = {}
# Planning costs as much as a few calls, and a growing cache gives every step new signatures.
CALLS_BEFORE_PLANNING = 4
_MOST_SIGNATURES = 1024
_branch: contextvars.ContextVar[PrefetchBranch | None] = contextvars.ContextVar("branch", default=None)


def lowers(kind: type[Op]) -> Callable[[LoweringT], LoweringT]:
    """Registers the function that launches an op's kernels."""

    def register(lowering: LoweringT) -> LoweringT:
        LOWERINGS[kind], EXECUTORS[kind] = lowering, KernelExecutor(kind, _execute)
        return lowering

    return register


@dataclasses.dataclass
class KernelExecutor(Executor):
    """A call that has a plan skips the checks too, since they look at nothing but its signature."""

    plans: dict[Hashable, LaunchPlan | int] = dataclasses.field(default_factory=dict)  # or the calls so far

    def __call__(self, *arguments: Any) -> Any:
        if (branch := _branch.get()) is not None:
            branch.note(self.kind.called_with(*arguments))
        plan = self.plans.get(key := signature(arguments), 0)
        if not isinstance(plan, int):
            result = plan(*arguments)
            return super().__call__(*arguments) if result is UNSUITED else result
        if len(self.plans) >= _MOST_SIGNATURES:
            self.plans.clear()
        self.plans[key] = plan + 1
        if plan == CALLS_BEFORE_PLANNING and _can_plan(op := self.kind.called_with(*arguments)):
            with torch.no_grad(), torch.autocast("cuda", enabled=False):
                result, self.plans[key] = run_and_plan(self.kind, arguments, run_with, _card_launcher(op.device))
            return result
        return super().__call__(*arguments)


@contextlib.contextmanager
def prefetching(device: torch.device) -> Iterator[None]:
    """Gives the graph that is being captured on the current stream a branch that prefetches weights."""
    if torch.version.hip or target_of(device).arch != 90:
        yield
        return
    token = _branch.set(branch := PrefetchBranch(_card_launcher(device), device))
    try:
        yield
    finally:
        _branch.reset(token)
        branch.join()


def _can_plan(op: Op) -> bool:
    """Checks read values, and ranks choose their collectives anew in each call."""
    return kernels_for(op) == "triton" and not (op.checked or op.compare_as or (isinstance(op, Moe) and op.group))


def _obstacle(op: Op) -> str | None:
    """Why this call cannot run on a card's kernels."""
    if op.device.type != "cuda" or torch.version.hip:
        return f"its tensors are on {op.device}, and the kernels need an NVIDIA GPU"
    if target_of(op.device).arch < OLDEST_ARCH:
        return f"the kernels need a card of compute capability {OLDEST_ARCH / 10} or newer"
    return None


def needs_float64(op: Op) -> bool:
    return any(tensor.dtype == torch.float64 for tensor in op.tensors().values())


def kernels_for(op: Op) -> str:
    """What `op.kernels` comes to for these tensors: "triton", "interpret" or "reference"."""
    if op.kernels == "reference":
        return op.kernels
    obstacle = None if op.kernels == "interpret" else _obstacle(op)
    if needs_float64(op):
        obstacle = "there are no float64 kernels"
    if op.kernels == "auto":
        return "reference" if obstacle else "triton"
    if obstacle:
        raise ValueError(f'{op.name} cannot use kernels="{op.kernels}": {obstacle}. Use "auto" or "reference"')
    return op.kernels


def run_with(op: Op, launcher: Launcher) -> Any:
    """Run `op`'s kernels through `launcher`, without any check."""
    return LOWERINGS[type(op)](op, launcher)


@functools.cache
def _card_launcher(device: torch.device) -> Launcher:
    # So that an op is the same binary whether or not a compiled graph has run before it.
    settle_assembler()
    return CardLauncher(device)


def _execute(op: Op) -> Any:
    kernels = kernels_for(op)
    if kernels == "reference":
        if op.compare_as:
            raise ValueError(
                f"{op.name} ({op.compare_as}) runs on its reference, so there is nothing to compare that with; "
                'without a GPU, use kernels="interpret"'
            )
        return _run_reference(op)
    launcher = _card_launcher(op.device) if kernels == "triton" else InterpretingLauncher()
    if op.compare_as:
        # The reference rounds the rows as the kernels will.
        op = packed.with_products_chosen(op, launcher.target) if isinstance(op, (Moe, Project)) else op
        return run_compared(op, functools.partial(run_with, launcher=launcher), _run_reference)
    return run_with(op, launcher)


def _run_reference(op: Op) -> Any:
    if isinstance(op, MlaAttention):
        op = dataclasses.replace(op, form=cost.choose_form(op))
    return run_across_ranks(op, Moe.reference) if isinstance(op, Moe) and op.group else op.reference()
