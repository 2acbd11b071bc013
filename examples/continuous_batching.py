"""Continuous batching over a stock DeepSeek-V3.2 model, with drafts from a multi-token prediction layer.

    python examples/continuous_batching.py [--drafts 2] [--eager]

The weights are random, and the vocabulary is so small that some drafts are right. Each request's tokens are
compared with those of a solo run of `generate` on transformers' own cache.
"""

import argparse
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV32Config, DeepseekV32ForCausalLM
from transformers.modeling_layers import MtpLayer
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32DecoderLayer, DeepseekV32RMSNorm

import latentc
from latentc.runtime import PoolFullError, Replay, count_kept, last_kept

MAX_LENGTH, MAX_BATCH, PREFILL_CHUNK = 96, 4, 16


def config_with(layers: int) -> DeepseekV32Config:
    return DeepseekV32Config(
        vocab_size=8, hidden_size=64, intermediate_size=96, num_hidden_layers=layers, first_k_dense_replace=layers,
        num_attention_heads=4, num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=32, qk_rope_head_dim=16,
        qk_nope_head_dim=32, v_head_dim=24, index_topk=8, index_head_dim=32, index_n_heads=32, eos_token_id=None,
        attn_implementation="sdpa",
    )  # fmt: skip


def randomised(module: nn.Module) -> Any:
    for weight in module.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=2 * weight.shape[1] ** -0.5)
    return module.eval()


class ReusableIndexer(nn.Module):
    """Remembers an indexer's selection, or answers with a given one without running it."""

    def __init__(self, indexer: nn.Module) -> None:
        super().__init__()
        self.indexer = indexer
        self.selection: Tensor | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.selection is None:
            self.selection = self.indexer(*args, **kwargs)
        return self.selection


class Speculator(nn.Module):
    """Verifies a step's drafts with the model, then drafts `drafts` more with a layer that has its own caches."""

    def __init__(self, model: Any, drafts: int, reuse_selection: bool = True) -> None:
        super().__init__()
        self.model, self.drafts, self.reuse_selection = model, drafts, reuse_selection
        layers = model.config.num_hidden_layers
        self.mtp = randomised(MtpLayer(config_with(layers + 1), DeepseekV32DecoderLayer, DeepseekV32RMSNorm, layers))
        self.mtp.mtp_block.self_attn.indexer = ReusableIndexer(self.mtp.mtp_block.self_attn.indexer)

    def predict(self, step: Any, following: Tensor, hidden: Tensor, selection: Tensor | None) -> tuple[Tensor, Tensor]:
        """From each position's hidden state and the token after it: the next state, and the keys that it used."""
        indexer, decoder = self.mtp.mtp_block.self_attn.indexer, self.model.model
        indexer.selection = selection
        rope = decoder.rotary_emb(hidden, step.position_ids)
        hidden = self.mtp(decoder.embed_tokens(following), hidden, rope, step.attention_mask(), step.position_ids, step)
        selection, indexer.selection = indexer.selection, None
        return hidden, selection

    def forward(self, step: Any, tokens: Tensor, is_draft: Tensor, upcoming: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`upcoming` is the prompt's next token, or -1. Returns the tokens kept, the token after them, and drafts."""
        hidden = self.model.model(tokens, **step.inputs()).last_hidden_state
        predicted = self.model.lm_head(hidden).argmax(-1)
        kept = count_kept(tokens, predicted, step.batch, is_draft)

        hidden, selection = self.predict(step, upcoming.where(upcoming >= 0, predicted), hidden, None)
        hidden = last_kept(hidden, step.batch, kept)
        drafts = [self.model.lm_head(hidden).argmax(-1)]
        for draft in step.drafts(kept, self.drafts - 1):
            reused = step.selection_for(draft, selection, kept) if self.reuse_selection else None
            hidden, _ = self.predict(draft, drafts[-1], hidden, reused)
            drafts.append(self.model.lm_head(hidden).argmax(-1))
        return kept, last_kept(predicted, step.batch, kept)[:, 0], torch.cat(drafts, 1)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    wanted: int
    output: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    accepted: int = 0

    def next_inputs(self, cached: int) -> list[tuple[int, bool, int]]:
        """For each token to run: itself, whether it is a draft, and the token that is known to follow it."""
        known = self.prompt + self.output
        pending = zip(known[cached:], [*known[cached + 1 :], -1], strict=True)
        certain = [(token, False, following) for token, following in pending][:PREFILL_CHUNK]
        return certain + [(token, True, -1) for token in self.drafts[: self.wanted - len(self.output) - 1]]


def serve(speculator: Speculator, requests: list[Request], max_tokens: int = 192, **compilation: Any) -> int:
    """Fills in each request's output. Returns how often a full pool sent a request back to the queue."""
    cache = latentc.PagedCache(speculator.model, max_tokens, MAX_LENGTH, page_size=8, draft_layers=1)
    shapes = [(MAX_BATCH, 1 + speculator.drafts), (MAX_BATCH, max(PREFILL_CHUNK, 1 + speculator.drafts))]
    one_token = torch.tensor(0), torch.tensor(False), torch.tensor(-1)
    replay = Replay(cache, speculator, shapes, inputs=one_token, lookahead=speculator.drafts - 1, **compilation)
    waiting, running, preempted = deque(requests), [], 0
    while waiting or running:
        if waiting and len(running) < MAX_BATCH and (not running or cache.free_tokens >= len(waiting[0].prompt)):
            running.append(waiting.popleft())
            cache.add(running[-1])
        while True:
            rows = {request: request.next_inputs(cache.lengths[request]) for request in running}
            inputs = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows.values()], batch_first=True)
            tokens, is_draft, upcoming = inputs.unbind(-1)
            try:
                results = replay({request: len(row) for request, row in rows.items()}, tokens, is_draft > 0, upcoming)
                break
            except PoolFullError:
                if len(running) == 1:
                    raise
                # The newest request gives up its pages, and computes them again later.
                waiting.appendleft(running.pop())
                cache.remove(waiting[0])
                waiting[0].drafts, preempted = [], preempted + 1

        for (request, row), kept, token, drafts in zip(rows.items(), *(r.tolist() for r in results), strict=True):
            cache.rollback(request, len(row) - kept)
            if row[kept - 1][2] < 0:
                accepted = [draft for draft, is_draft, _ in row[:kept] if is_draft]
                request.output += [*accepted, token]
                request.drafts, request.accepted = drafts, request.accepted + len(accepted)
            if len(request.output) == request.wanted:
                running.remove(request)
                cache.remove(request)
    return preempted


def solo(model: Any, request: Request) -> list[int]:
    prompt = torch.tensor([request.prompt], device=model.device)
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": request.wanted, "do_sample": False}
    return model.generate(prompt, **settings)[0, len(request.prompt) :].tolist()


def build(drafts: int, device: str) -> tuple[Speculator, list[Request]]:
    torch.manual_seed(0)
    speculator = Speculator(randomised(DeepseekV32ForCausalLM(config_with(2))), drafts).to(device)
    sizes = [(40, 24), (5, 30), (23, 12), (61, 20), (1, 16), (33, 28), (17, 9)]
    return speculator, [Request(torch.randint(8, (length,)).tolist(), wanted) for length, wanted in sizes]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafts", type=int, default=2, choices=range(1, 9), help="tokens drafted in each step")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args()
    speculator, requests = build(options.drafts, "cuda" if torch.cuda.is_available() else "cpu")
    with latentc.record() as reports:
        preempted = serve(speculator, requests, backend=None if options.eager else "latentc")
    for report in reports:
        print("compiled:", ", ".join(f"{count} {op}" for op, count in report.ops.items()))
    same = [request.output == solo(speculator.model, request) for request in requests]
    for request, equal in zip(requests, same, strict=True):
        print(
            f"prompt of {len(request.prompt):2}: {len(request.output):2} tokens, {request.accepted} of them drafted,",
            "equal to the solo run" if equal else "NOT equal to the solo run",
        )
    print(f"a full pool sent {preempted} requests back to the queue")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
