"""RoPE written with complex numbers becomes real arithmetic. Inductor fuses that, but calls each complex op alone."""

import torch
from torch import fx

from .builder import Builder
from .graph import Writes, arguments, is_tensor, op_name, storages, value
from .manager import Context

Parts = tuple[fx.Node, fx.Node]
_MOST_DEPTH = 16


def real_rotation(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in [node for node in graph.nodes if op_name(node) == "view_as_real"]:
        product = node.all_input_nodes[0]
        if op_name(product) != "mul" or writes.to(product) or not all(map(_is_plain_complex, product.args)):
            continue
        if not any(map(writes.to, product.all_input_nodes)):
            build = Builder(node)
            (a, b), (c, d) = (_parts(build, factor, writes) for factor in product.args)
            # (a + bi)(c + di), with both parts side by side in a last dimension of 2.
            is_real = build.eq(build.arange(2, device=value(node).device), 0)
            a, b, c, d = (build.unsqueeze(part, -1) for part in (a, b, c, d))
            real, imaginary = build.sub(build.mul(a, c), build.mul(b, d)), build.add(build.mul(a, d), build.mul(b, c))
            build.replace(node, build.where(is_real, real, imaginary))
            matches += 1
    return matches


def _is_plain_complex(node: object) -> bool:
    return is_tensor(node) and value(node).dtype == torch.complex64 and not value(node).is_conj()  # type: ignore[arg-type]


def _parts(build: Builder, node: fx.Node, writes: Writes, depth: int = _MOST_DEPTH) -> Parts:
    """The real and imaginary parts, from before the tensor became complex if the way there is plain."""
    # Each layer may move the same angles to the device where they are, which makes a chain as long as the model.
    while op_name(node) == "to" and storages(node) == storages(same := node.all_input_nodes[0]) and not writes.to(same):
        node = same
    name, sources = op_name(node), node.all_input_nodes
    if depth and not any(map(writes.to, sources)):
        if name == "view_as_complex":
            return build.select(sources[0], -1, 0), build.select(sources[0], -1, 1)
        if name == "polar":
            length, angle = arguments(node)["abs"], arguments(node)["angle"]
            return build.mul(length, build.cos(angle)), build.mul(length, build.sin(angle))
        scales = name == "mul" and isinstance(node.args[1], (int, float))
        if (scales or name == "unsqueeze") and _is_plain_complex(sources[0]):
            real, imaginary = (
                build.call(node.target, part, node.args[1]) for part in _parts(build, sources[0], writes, depth - 1)
            )
            return real, imaginary
    pairs = build.view_as_real(node)
    return build.select(pairs, -1, 0), build.select(pairs, -1, 1)
