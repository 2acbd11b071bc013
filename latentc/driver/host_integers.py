"""Takes the arithmetic on Python integers out of a step that will be captured."""

import torch
from torch import fx

from ..ir.torch_internals import example_of
from ..passes.graph import op_name
from ..runtime.step_integers import Arithmetic, step_integer

# On an int64 tensor, these do the same with a number and with a tensor that holds it.
_TAKE_EITHER = frozenset({"add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"})


def is_integer(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(example_of(node), torch.SymInt)


def can_move(integer: fx.Node) -> bool:
    """Whether it follows from the step's integer inputs alone, and no kernel needs it as a number."""
    return all(map(is_integer, integer.all_input_nodes)) and all(
        user.op == "output" or is_integer(user) or _takes_a_tensor_too(user, integer) for user in integer.users
    )


def _takes_a_tensor_too(user: fx.Node, integer: fx.Node) -> bool:
    if op_name(user) not in _TAKE_EITHER or user.args[1:] != (integer,) or user.kwargs:
        return False
    return getattr(example_of(user.all_input_nodes[0]), "dtype", None) == torch.int64


def move_integers(module: fx.GraphModule, device: torch.device) -> Arithmetic:
    """Has the kernels of a plain step read its integers from memory. Returns what the host must do before a replay."""
    graph, host = module.graph, fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    operands: list[fx.Node] = []
    for integer in filter(is_integer, list(graph.nodes)):
        copies[integer] = host.node_copy(integer, copies.__getitem__)
        for user in [user for user in integer.users if user.op != "output" and not is_integer(user)]:
            with graph.inserting_before(user):
                user.update_arg(1, graph.call_function(step_integer, (integer, len(operands), device)))
            user.target = user.target.overloadpacket.Tensor
            operands.append(copies[integer])
    host.output((operands, fx.map_arg(graph.output_node().args[0], copies.get)))
    module.recompile()
    return fx.GraphModule({}, host).forward
