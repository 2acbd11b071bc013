"""The policy by which `moe` and `reduce_if_needed` pick a communication method."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from ...lowering.distributed.policy import Policy, Workload, agree_on, choose_method
from .mesh import ranks_of


def set_policy(mesh: DeviceMesh, policy: Policy) -> None:
    """Every rank of the mesh must call this, with equal policies. Compiled graphs follow it from their next call."""
    ranks = ranks_of(mesh)
    if not isinstance(policy, Policy):
        raise ValueError(f"policy is {policy!r}; it must be a Policy")
    agree_on(policy, ranks)


def method_for(mesh: DeviceMesh, tokens: int, top_k: int, partial_shared: bool = False) -> str:
    """The method that `reduce_if_needed` will assume for this batch: "all_gather" or "all_to_all".

    `partial_shared` says whether that op will be given shared experts.
    """
    if torch.compiler.is_compiling():
        raise RuntimeError("a traced choice of method would freeze; call method_for inside your experts' custom op")
    return choose_method(Workload(tokens, top_k, partial_shared=partial_shared), ranks_of(mesh))
