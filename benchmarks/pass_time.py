"""Times the passes on DeepSeek-V3.2 at two depths, without weights or a GPU: python -m benchmarks.pass_time"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import fx

from latentc.driver.retrace import retrace
from latentc.integrations import weightless
from latentc.passes import PIPELINE, run_passes


def traced_step(layers: int) -> fx.Graph:
    """One decode step, as the first pass sees it. All the layers are alike."""
    config = transformers.DeepseekV32Config(num_hidden_layers=layers, first_k_dense_replace=0)
    model, graphs = weightless.build(config, torch.bfloat16), []

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graphs.append(retrace(module).graph)
        return module.forward

    step = weightless.step(model, weightless.started_cache(model, 2, 4096), 2, 1)
    with torch.no_grad():
        torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(**step)
    return graphs[0]


def cost_of_passes(graph: fx.Graph, meter: Callable[[], float] = time.process_time) -> dict[str, float]:
    """How far `meter` moves in each pass, with the clean-up and the verification that follow it."""
    costs: dict[str, float] = {}
    for rewrite in PIPELINE:
        start = meter()
        run_passes(graph, [rewrite])
        costs[rewrite.__name__] = costs.get(rewrite.__name__, 0) + meter() - start
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=(6, 60))
    few, many = parser.parse_args().layers
    # The first run fills the caches that every later one finds.
    _, shallow, deep = (cost_of_passes(traced_step(layers)) for layers in (1, few, many))
    print(f"{'CPU seconds':28}{few:>4} layers{many:>4} layers   ratio")
    rows = [(name, shallow[name], deep[name]) for name in shallow]
    for name, short, long in [*rows, ("all passes", sum(shallow.values()), sum(deep.values()))]:
        print(f"{name:28}{short:11.3f}{long:11.3f}{long / short:8.1f}")


if __name__ == "__main__":
    main()
