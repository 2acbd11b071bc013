"""Tiny stock models under transformers' own parallel plans."""

import copy
import importlib.util
import inspect

import pytest
import torch
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from tests import families

ONE_ROUTED_LAYER = dict(num_hidden_layers=1, first_k_dense_replace=0)
# Up to 5.17, a model has either the tensor-parallel plan or the expert-parallel one, and takes a ready mesh.
ONE_PLAN_AT_A_TIME = "device_mesh" in inspect.signature(PreTrainedModel.prepare_distribute_model).parameters


def plan_arguments(mesh, plan):
    """What `from_pretrained` takes for the plan "tensor" or "expert"."""
    if importlib.util.find_spec("accelerate") is None:
        pytest.skip("transformers loads a distributed model only with accelerate")
    if torch.cuda.is_available() and not ONE_PLAN_AT_A_TIME:
        pytest.skip("this transformers makes an NCCL mesh, whose ranks cannot share a card")
    settings = {"tp_size": mesh.size()}
    if plan == "expert":
        settings |= {"enable_expert_parallel": True} if ONE_PLAN_AT_A_TIME else {"ep_size": mesh.size()}
    return {"distributed_config": DistributedConfig(**settings)} | ({"device_mesh": mesh} if ONE_PLAN_AT_A_TIME else {})


def distributed(model, mesh, plan, experts="grouped_mm"):
    """A twin of `model` under that plan."""
    twin = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=model.state_dict(), dtype=model.dtype,
        experts_implementation=experts, attn_implementation=model.config._attn_implementation,
        **plan_arguments(mesh, plan),
    )  # fmt: skip
    return twin.eval()


def tokens(counts, device, seed):
    """Token ids for requests with these counts of new tokens, padded on the right, and which of them are real."""
    counts = torch.tensor(list(counts), device=device)
    ids, _ = families.prompt(len(counts), int(counts.max()), device=device, seed=seed)
    return ids, torch.arange(ids.shape[1], device=device) < counts[:, None]
