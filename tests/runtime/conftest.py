import contextvars
import types

import pytest
import torch

from latentc.ir import torch_internals as internals
from latentc.runtime import capture, growing_step


@pytest.fixture
def captures(monkeypatch):
    """Stands in for CUDA graphs: a replay repeats the call of its capture, on that call's tensors and integers."""
    graphs = []

    def record(call, *_):
        results, context = [], contextvars.copy_context()

        def replay():
            results[:] = context.run(call)

        graphs.append(types.SimpleNamespace(replay=replay, pool=lambda: None))
        return graphs[-1], results

    monkeypatch.setattr(capture, "record", record)
    monkeypatch.setattr(growing_step, "card_memory", lambda device: 1 << 30)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(internals, "current_stream", lambda device: None)
    monkeypatch.setattr(
        internals, "lie_at", lambda given, at, places: all(given[p].data_ptr() == at[p] for p in places)
    )
    return graphs
