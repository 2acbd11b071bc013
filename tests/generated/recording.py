"""Records a program's calls of torch, with its effects and detours among them, as a graph like Dynamo's."""

import functools
import operator
import random
import re

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from tests.generated.detours import DETOURS
from tests.generated.effects import EFFECTS, Scene
from tests.generated.inputs import arguments, values
from tests.generated.layer import layer

# As in Dynamo's graphs, no input has the name of an op.
_PREFIX = "in_"


def record(program):
    """A module whose placeholders are named after the inputs that the program uses."""
    recorder = _run(program, {})
    sites = {}
    for name, seed in program.detours + program.effects:
        rng, steps = random.Random(seed), range(len(recorder.results))
        if name in DETOURS:
            results = enumerate(recorder.results)
            likely = [step for step, result in results if torch.is_tensor(result) and DETOURS[name].accepts(result)]
        else:
            # Passes move writes, so what follows one is the most at risk.
            likely = recorder.writing_steps if rng.random() < 0.3 else steps
        sites.setdefault(rng.choice(likely or steps), []).append(((DETOURS | EFFECTS)[name], rng))
    return fx.GraphModule({}, (_run(program, sites) if sites else recorder).graph)


def input_names(module):
    return [node.target.removeprefix(_PREFIX) for node in module.graph.find_nodes(op="placeholder")]


def source(module):
    return re.sub(r";  [\w =]+ = None$", "", module.code.strip(), flags=re.MULTILINE)


def _run(program, sites):
    given = arguments(program, values(program, 0))
    recorder = _Recorder(given, sites)
    with torch.set_grad_enabled(program.learned is not None), recorder:
        results = layer(program, given)
    recorder.graph.output(tuple(map(recorder.node_of, results + recorder.also_returned)))
    return recorder


class _Recorder(TorchFunctionMode):
    def __init__(self, given, sites):
        super().__init__()
        self.graph, self.also_returned = fx.Graph(), []
        self.results, self.writing_steps = [], []
        self._given, self._sites, self._in_effect = given, sites, False
        # Tensors hash by identity.
        self._names, self._nodes = {tensor: name for name, tensor in given.items()}, {}
        self._repeatable, self._uninitialised = [], set()

    def node_of(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._nodes:
            with self.graph.inserting_before(None):
                self._nodes[value] = self.graph.placeholder(_PREFIX + self._names[value])
        return self._nodes[value]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        result = function(*args, **kwargs)
        writes = name == "__setitem__" or re.fullmatch(r".*[^_]_", name)
        parts = result if isinstance(result, (tuple, list)) else [result]
        if not writes and not any(isinstance(part, torch.Tensor) for part in parts):
            return result
        node = self._call(function, *fx.node.map_aggregate((tuple(args), kwargs), self._argument))
        if isinstance(result, torch.Tensor):
            self._nodes[result] = self._nodes.get(result, node) if writes else node
        elif parts is result:
            for place, part in enumerate(parts):
                self._nodes[part] = self.graph.call_function(operator.getitem, (node, place))
        if self._in_effect:
            return result
        if name == "new_empty":
            self._uninitialised.add(result.untyped_storage().data_ptr())
        elif writes:
            self.writing_steps.append(len(self.results))
        elif isinstance(result, torch.Tensor):
            self._repeatable.append(functools.partial(function, *args, **kwargs))
        for effect, rng in self._sites.get(len(self.results), ()):
            result = self._after(effect, rng, result)
        self.results.append(result)
        return result

    def _argument(self, value):
        return list(value) if isinstance(value, torch.Size) else self.node_of(value)

    def _call(self, function, args, kwargs):
        name = function.__name__
        if name == "__get__":
            return self.graph.call_function(getattr, (args[0], function.__self__.__name__))
        if name in ("__rsub__", "__rdiv__"):
            return self.graph.call_function(operator.sub if name == "__rsub__" else operator.truediv, args[::-1])
        if name.startswith("__"):
            return self.graph.call_function(getattr(operator, name), args)
        if getattr(torch.Tensor, name, None) is function:
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(function, args, kwargs)

    def _after(self, effect, rng, result):
        known = [t for t in self._nodes if t.untyped_storage().data_ptr() not in self._uninitialised]
        inputs, made = [t for t in known if t in self._names], [t for t in known if t not in self._names]
        scene = Scene(rng, inputs, made, self._repeatable, self._given.get("alias"), self.also_returned)
        is_plain = any(result is tensor for tensor in known)
        self._in_effect = True
        with self:
            changed = effect(scene, result if is_plain else scene.any_tensor())
        self._in_effect = False
        return changed if is_plain else result
