"""Blocks that no graph shows, recognised by how the widths of a module's matrices fit together."""

import inspect
import itertools
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from ...ir import torch_internals as internals
from ...passes import Declined
from .breaks import CompiledCall, Cut, GraphBreak, break_within, has_loop, place_of_code

STACK_THEM = "stack their weights, and gather each token's with the router's ids"
IN_A_LOOP = f"comes with the Python loop in which they run; {STACK_THEM}"
# For each function of a cut call, the modules for which it has been compiled.
_compiled_for: "weakref.WeakKeyDictionary[CodeType, weakref.WeakSet[nn.Module]]" = weakref.WeakKeyDictionary()


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs. Its weight may be packed, or be fetched when it is read."""
    widths = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return widths if all(isinstance(width, int) for width in widths) else None  # type: ignore[return-value]


def up_projection_of(block: nn.Module) -> nn.Module | None:
    """The layer that expands the latent to keys and values, if `block` is a latent attention."""
    layers = {child: widths for child in block.children() if (widths := _widths(child))}
    if not 4 <= len(layers) <= 12:
        return None
    for down, up, query, out in itertools.permutations(layers, 4):
        (hidden, compressed), (latent, expanded), (values, result) = layers[down], layers[up], layers[out]
        rope, nopes, queries = compressed - latent, expanded - values, layers[query][1]
        if result != hidden or rope < 0 or nopes <= 0 or not latent < min(hidden, values):
            continue
        heads, rest = divmod(queries - nopes, rope) if rope else (0, queries - nopes)
        if not rest and (not rope or (heads > 1 and nopes % heads == values % heads == 0)):
            return up
    return None


def _own_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    if (widths := _widths(module)) is not None:
        return [widths[::-1]]
    return [tuple(parameter.shape) for parameter in module.parameters(recurse=False)]


def _experts_of(block: nn.Module) -> nn.Module | None:
    """What holds the experts, if `block` has a router's matrix and as many experts as that has rows."""
    near = [block, *block.children()]
    gates = [each for child in near[1:] if not isinstance(child, nn.ModuleList) for each in child.children()]
    routers = {shape for module in near + gates for shape in _own_shapes(module) if len(shape) == 2 and shape[0] > 1}
    for holder, (count, hidden) in itertools.product(near, routers):
        if isinstance(holder, (nn.ModuleList, nn.ModuleDict)):
            if len(holder) == count and _is_mlp(next(holder.children(), holder), hidden):
                return holder
        elif sum(len(shape) == 3 and shape[0] == count and hidden in shape[1:] for shape in _own_shapes(holder)) > 1:
            return holder
    return None


def _is_mlp(module: nn.Module, hidden: int) -> bool:
    """Whether it is two or three matrices from `hidden` and back, with no norm, which a whole layer would have."""
    shapes = [shape for each in module.modules() for shape in _own_shapes(each)]
    return len(shapes) in (2, 3) and all(len(shape) == 2 and hidden in shape for shape in shapes)


def _code_of(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def _place(module: nn.Module) -> str:
    return place_of_code(code) if (code := _code_of(module)) else "an unknown line"


def _wrapper_of(module: nn.Module) -> CodeType | None:
    """The code that a library has put in place of this one module's `forward`."""
    return next(_entries_of(module), None) if "forward" in vars(module) else None


def _entries_of(module: nn.Module) -> Iterator[CodeType]:
    """The code of `forward` and of its wrappers, which other modules may share."""
    function: Any = module.forward
    while function is not None:
        if code := getattr(getattr(function, "func", function), "__code__", None):
            yield code
        function = getattr(function, "__wrapped__", None)


def _is_offloaded(layer: nn.Module) -> bool:
    # Some libraries' mappings of parameters fetch whatever is read.
    held = vars(layer)["_parameters"]
    return type(held) is dict and any(each is not None and each.is_meta for each in held.values())


def path_of_running_block(call: CompiledCall, what: str) -> str | None:
    block = next(filter(_experts_of if what == "experts" else up_projection_of, call.running_modules), None)
    return None if block is None else call.paths[block]


def hidden_attention(call: CompiledCall, cause: GraphBreak, has_weights: bool) -> Iterator[Declined]:
    for block, path in call.paths.items():
        if (up := up_projection_of(block)) is None:
            continue
        if internals.is_hidden_from_dynamo(block.forward):
            yield Cut("attention", "torch.compiler.disable breaks the graph around it", _place(block), path)
        elif has_weights and _is_offloaded(up) and (hook := _wrapper_of(up)) and (fetch := break_within(hook)):
            effect = "comes with fetching its offloaded weights; keep the attention on the device"
            yield fetch.cut("attention", effect, _place(block), path)
        elif internals.has_exceeded_a_limit():
            # Dynamo compiles nothing that such a function calls. Which layers it was refused for is not known.
            spent = (code for code in _entries_of(block) if internals.graphs_left_for(code) <= 0)
            yield from (_beyond_the_limit("attention", cause, code, "") for code in itertools.islice(spent, 1))


def looping_experts(call: CompiledCall) -> Iterator[Declined]:
    for block, path in call.paths.items():
        if (holder := _experts_of(block)) is None:
            continue
        if isinstance(holder, (nn.ModuleList, nn.ModuleDict)):
            reason = "each is a module of its own, so they run in a Python loop, which breaks the graph or is unrolled"
            remedy = f"{STACK_THEM}, or load the checkpoint with latentc.from_pretrained"
            yield Cut("experts", f"{reason}; {remedy}", _place(block), path)
        elif (code := _code_of(holder)) and has_loop(code) and (cause := break_within(code)):
            remedy = ' or, in transformers, load the model with experts_implementation="grouped_mm"'
            yield cause.cut("experts", IN_A_LOOP + remedy, _place(holder), path)


def layers_beyond_the_limit(call: CompiledCall, cause: GraphBreak, lowered: set[str]) -> Iterator[Declined]:
    """Dynamo compiles a cut model layer by layer, and one function only so many times. `lowered` is by this graph."""
    if not call.running_modules:
        return
    (code, _), layer = call.frames[0], call.running_modules[0]
    compiled = _compiled_for.setdefault(code, weakref.WeakSet())
    compiled.add(layer)
    if internals.graphs_left_for(code) <= 1 and len(compiled) > 1:
        later = [module for module in call.later_modules if type(module) is type(layer)]
        yield from (
            _beyond_the_limit(what, cause, code, call.paths[each]) for what in sorted(lowered) for each in later
        )


def _beyond_the_limit(what: str, cause: GraphBreak, code: CodeType, path: str) -> Declined:
    reason = (
        f"after {cause.description} Dynamo compiles the model piece by piece, and it has reached its limit for this "
        "function, so layers that need a graph of their own run eagerly; "
        "raise torch.compiler.config.recompile_limit"
    )
    return Cut(what, reason, place_of_code(code), path, culprit="recompile_limit")
