"""From a mesh to its process group, and from a tensor to this rank's share. Nothing here communicates."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...lowering.distributed.collectives import Ranks


def ranks_of(mesh: DeviceMesh) -> Ranks:
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh is {mesh!r}; it must be a DeviceMesh, such as init_device_mesh('cuda', (ranks,))")
    if mesh.ndim != 1:
        raise ValueError(f"the mesh has {mesh.ndim} dimensions; pick one of them, as in mesh['name']")
    if mesh.get_coordinate() is None:
        raise ValueError(f"this process is not in the mesh, whose ranks are {mesh.mesh.tolist()}")
    return Ranks(mesh.get_group())


def group_name(mesh: DeviceMesh) -> str:
    """What the ops take as their `group`."""
    return ranks_of(mesh).group.group_name


def expect_divisible(count: int, what: str, ranks: int) -> None:
    if count % ranks:
        raise ValueError(f"{count} {what} do not divide among {ranks} ranks")


def shard_experts(weight: Tensor, mesh: DeviceMesh) -> Tensor:
    """A view of this rank's experts in `weight` `[experts, ...]`."""
    return _share(weight, 0, "experts", ranks_of(mesh))


def shard_heads(tensor: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    """A view of this rank's heads, which are along `dim`."""
    return _share(tensor, dim, "heads", ranks_of(mesh))


def _share(tensor: Tensor, dim: int, what: str, ranks: Ranks) -> Tensor:
    expect_divisible(tensor.shape[dim], what, ranks.size)
    count = tensor.shape[dim] // ranks.size
    return tensor.narrow(dim, ranks.rank * count, count)
