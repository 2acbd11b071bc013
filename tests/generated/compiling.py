"""Takes a program through latentc's passes and lowering. The rewritten graph then runs eagerly, without Inductor."""

import copy

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from latentc.driver.options import Options
from latentc.driver.rewrite import rewrite
from latentc.ir.torch_internals import GET_DATA
from tests.generated.layer import layer
from tests.generated.recording import input_names


class Compiled:
    """Compiles on the first call, which takes the inputs by name."""

    def __init__(self, program, module):
        self.reports, self.graphs = [], []
        self._program, self._module, self._function = program, module, None

    def __call__(self, given):
        inputs = [given[name] for name in input_names(self._module)]
        if self._function is None:
            self._function = self._through_dynamo() if self._program.dynamo else self._directly(inputs)
        return self._function(given) if self._program.dynamic else self._function(*inputs)

    def _backend(self, module, inputs):
        self.reports.append(rewrite(module, Options.parse(options={"kernels": self._program.kernels})))
        self.graphs.append(module.graph)
        return module.forward

    def _through_dynamo(self):
        torch.compiler.reset()
        program = self._program
        # The recording has its sizes written out, and the layer itself has not.
        function = (lambda given: layer(program, given)) if program.dynamic else self._module.forward
        return torch.compile(function, backend=self._backend, dynamic=program.dynamic)

    def _directly(self, inputs):
        """Gives the recording the fake inputs and the spelling that Dynamo would, at a fraction of its cost."""
        module = fx.GraphModule({}, copy.deepcopy(self._module.graph))
        for node in module.graph.find_nodes(op="call_function", target=getattr):
            if node.args[1] == "data":
                node.target, node.args = GET_DATA, node.args[:1]
        module.recompile()
        mode = FakeTensorMode(shape_env=ShapeEnv())
        fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in inputs]
        for node, fake in zip(module.graph.find_nodes(op="placeholder"), fakes, strict=True):
            node.meta["example_value"] = fake
        # latentc traces the graph again, so it needs the other nodes' values only to see where gradients go.
        if self._program.learned:
            with mode:
                _Examples(module).run(*fakes)
        return self._backend(module, inputs)


class _Examples(fx.Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = example = super().run_node(node)
        return example
