"""Fixes, in each IR node's arguments, the choices that change what runs, and works out the kernels to expect."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import MlaAttention, Op, bind
from ..ir.attention import Attention
from ..ir.op import named_arguments
from ..ir.sizes import example_size
from ..ir.verifier import nodes_of
from ..kernels.launchers import RecordingLauncher
from ..kernels.source import Kernel
from ..kernels.targets import INTERPRETER, TARGETS, target_of
from . import cost, hopper
from .dispatch import LOWERINGS, kernels_for, run_with


class LoweredOp(NamedTuple):
    node: fx.Node
    runs_on: str
    form: str | None
    kernels: tuple[Kernel, ...]  # at the example's sizes; where the reference runs, those an H200 would use


def lower_graph(graph: fx.Graph, kernels: str, checked: bool = False) -> list[LoweredOp]:
    lowered = []
    for node in nodes_of(graph, Op):
        op = bind(node)
        if type(op) not in LOWERINGS:
            continue
        # A direct call that names its kernels keeps them.
        op = dataclasses.replace(op, kernels=kernels) if op.kernels == "auto" else op
        choices: dict[str, Any] = {"kernels": kernels_for(op)} | ({"checked": True} if checked else {})
        if isinstance(op, MlaAttention):
            choices["form"] = cost.choose_form(op)
        node.args, node.kwargs = (), named_arguments(node) | choices
        lowered.append(LoweredOp(node, choices["kernels"], choices.get("form"), _expected_kernels(bind(node))))
    return lowered


def schedule_notes(lowered: list[LoweredOp]) -> list[str]:
    """Why the attentions on a card cannot have its fastest schedules."""
    cards = {bind(op.node).device for op in lowered if op.runs_on == "triton" and isinstance(bind(op.node), Attention)}
    reasons = {hopper.obstacle(target_of(card)) for card in cards}
    return [f"The portable schedules are used, not the Hopper ones: {reason}." for reason in reasons if reason]


def _expected_kernels(op: Op) -> tuple[Kernel, ...]:
    if any(tensor.dtype == torch.float64 for tensor in op.tensors().values()):
        return ()
    targets = {"interpret": INTERPRETER, "reference": TARGETS[90]}
    recorder = RecordingLauncher(targets.get(op.kernels) or target_of(op.device))
    run_with(dataclasses.replace(op, **{name: _example(value) for name, value in vars(op).items()}), recorder)
    return tuple(dict.fromkeys(launch.kernel for launch in recorder.launches))


def _example(value: Any) -> Any:
    if isinstance(value, list):
        return [_example(item) for item in value]
    if isinstance(value, torch.Tensor):
        shape, strides = ([example_size(size) for size in sizes] for sizes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return example_size(value) if isinstance(value, torch.SymInt) else value
