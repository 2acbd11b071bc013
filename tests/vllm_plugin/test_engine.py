"""vLLM's engine on latentc gives transformers' log-probabilities. `make test-vllm` runs this on each release."""

import importlib.metadata
import importlib.util
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from latentc.integrations.hf import CACHE_KEYWORD
from latentc.ir import formats
from tests import families

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
HERE = Path(__file__).parent
ENVIRONMENT = dict(
    # With no device named, vLLM keeps Triton.
    CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1",
    VLLM_DISABLE_COMPILE_CACHE="1",
    PYTHONPATH=os.pathsep.join([str(HERE / "site"), str(HERE.parent.parent), os.environ.get("PYTHONPATH", "")]),
)  # fmt: skip
NO_EXPERTS = dict(first_k_dense_replace=2)
INDEXED = NO_EXPERTS | dict(index_head_dim=128, index_topk=16)
_TEXT = torch.randint(3, 256, (100,), generator=torch.Generator().manual_seed(0)).tolist()
# With 48 tokens a step, these are chunked, mixed with decodes, and found in the cache of prefixes.
PROMPTS = [_TEXT[:5], _TEXT, _TEXT[:70], _TEXT[40:73], _TEXT[9:10], _TEXT[50:57], _TEXT[60:67]]


def rounded(rows, cache_format):
    return formats.dequantise(*formats.quantise(rows, cache_format), cache_format)


class RoundingCache(transformers.DynamicCache):
    def __init__(self, config, latent, rope):
        super().__init__(config=config)
        self.latent, self.rope = latent, rope

    def update(self, latent, rope, *args, **kwargs):
        return super().update(self.latent(latent), self.rope(rope), *args, **kwargs)

    def update_compressed_states(self, keys, *args, **kwargs):
        return super().update_compressed_states(rounded(keys, formats.FP8_PAGE), *args, **kwargs)


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], env=os.environ | ENVIRONMENT, capture_output=True, text=True)


@pytest.fixture
def serve(tmp_path):
    def serve(model, settings, latent=torch.clone, rope=torch.clone, tolerance=2e-4, prompts=PROMPTS, **job):
        model.save_pretrained(tmp_path, state_dict=model.state_dict() | job.pop("more_weights", {}))
        (tmp_path / "job").write_text(json.dumps(job | dict(folder=str(tmp_path), settings=settings, prompts=prompts)))
        done = run("-m", "tests.vllm_plugin.engine", tmp_path / "job", tmp_path / "result")
        if done.returncode:
            raise RuntimeError(done.stdout[-3000:] + done.stderr[-6000:])
        result = json.loads((tmp_path / "result").read_text())
        assert len(result["requests"]) >= len(prompts) - len(job.get("cancelled", ()))
        for request in result["requests"]:
            tokens, count = torch.tensor([request["tokens"]]), len(request["logprobs"])
            logits = model(tokens[:, :-1], **{CACHE_KEYWORD: RoundingCache(model.config, latent, rope)}).logits
            want = logits[0, -count:].log_softmax(-1).amax(-1)
            torch.testing.assert_close(torch.tensor(request["logprobs"]), want, atol=tolerance, rtol=0)
        return result

    return serve


def has_our_indexer():
    return importlib.metadata.version("vllm").startswith("0.24.")


def needs_our_indexer():
    if not has_our_indexer():
        pytest.skip("this release keeps its own indexer, which needs a GPU")


def test_dense_with_chunks_prefixes_and_any_heads_and_pages(serve):
    model = families.build("deepseek_v3", num_attention_heads=3, num_key_value_heads=3, **NO_EXPERTS)
    result = serve(model, dict(block_size=24))
    assert max(request["cached"] for request in result["requests"]) == 48


def test_sparse_in_a_graph_that_vllm_compiles_in_pieces(serve):
    needs_our_indexer()
    compiled = {"custom_ops": ["none"], "mode": 3, "backend": "eager", "compile_sizes": []}
    serve(families.build("deepseek_v32", **INDEXED), dict(enforce_eager=False, compilation_config=compiled))


def test_sparse_attention_beside_vllms_own_indexer(serve):
    if has_our_indexer():
        pytest.skip("this release takes latentc's indexer")
    serve(families.build("deepseek_v32", kv_lora_rank=512, qk_rope_head_dim=64, **INDEXED | dict(index_topk=128)), {})


@pytest.mark.slow
def test_a_flat_e4m3_cache_with_a_scale(serve):
    def stored(rows):
        return (rows / 0.3).to(formats.FP8).float() * 0.3

    serve(families.build("deepseek_v3", **NO_EXPERTS), dict(kv_cache_dtype="fp8"), stored, stored, cache_scale=0.3)


@pytest.mark.slow
def test_sparse_on_flash_mlas_rows(serve):
    needs_our_indexer()
    model = families.build("deepseek_v32", kv_lora_rank=512, qk_rope_head_dim=64, **INDEXED)
    serve(
        model,
        dict(kv_cache_dtype="fp8_ds_mla"),
        lambda rows: rounded(rows, formats.FP8_ROW),
        lambda rows: rows.bfloat16().float(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_drafts_from_an_mtp_layer(serve, family):
    if family == "deepseek_v32":
        needs_our_indexer()
    # With few tokens to choose from, some drafts are right.
    settings = (INDEXED if family == "deepseek_v32" else {}) | dict(first_k_dense_replace=3, vocab_size=6)
    model = families.build(family, **settings)
    width = model.config.hidden_size
    mtp = model.model.layers[1].state_dict() | {
        "enorm.weight": torch.ones(width), "hnorm.weight": torch.ones(width),
        "eh_proj.weight": torch.eye(width, 2 * width),
        "shared_head.norm.weight": torch.ones(width), "shared_head.head.weight": model.lm_head.weight,
        "embed_tokens.weight": model.model.embed_tokens.weight,
    }  # fmt: skip
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "attention_backend": "CUSTOM"}
    result = serve(
        model, dict(speculative_config=drafts), prompts=[[token % 6 for token in prompt] for prompt in PROMPTS],
        tokens=8, more_weights={f"model.layers.2.{name}": weight.clone() for name, weight in mtp.items()},
    )  # fmt: skip
    assert result["counts"]["vllm:spec_decode_num_accepted_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("context_ranks", [1, 2])
def test_two_ranks(serve, context_ranks):
    ranks = dict(tensor_parallel_size=2, decode_context_parallel_size=context_ranks, cp_kv_cache_interleave_size=4)
    serve(families.build("deepseek_v3", **NO_EXPERTS), ranks | dict(block_size=8))


@pytest.mark.slow
def test_five_hundred_requests_with_cancellations_and_preemption(serve):
    draw = random.Random(0)
    prompts = [_TEXT[draw.choice([0, draw.randrange(50)]) :][: draw.choice([1, 3, 9, 20, 50])] for _ in range(500)]
    settings = dict(block_size=4, num_gpu_blocks_override=34, max_num_seqs=16)
    result = serve(
        families.build("deepseek_v3", **NO_EXPERTS), settings, prompts=prompts, cancelled=[*range(0, 500, 7)]
    )
    assert result["counts"]["vllm:num_preemptions"] > 0 and len(result["requests"]) < 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "named"),
    [(dict(enable_lora=True), "enable_lora"), (dict(kv_cache_dtype="fp8_ds_mla"), r"fp8_ds_mla at widths \(64, 16\)"),
     (dict(kv_cache_dtype="fp8_e5m2"), "kv_cache_dtype not supported")],
)  # fmt: skip
def test_an_unsupported_setting_is_refused_at_start_up(serve, settings, named):
    with pytest.raises(RuntimeError, match=f"ValueError: .*{named}"):
        serve(families.build("deepseek_v3", **NO_EXPERTS), settings)


def test_the_plugin_imports_nothing_of_latentc_and_yields_to_another():
    done = run("-c", """if True:
        import sys, latentc_vllm, vllm.plugins
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
        vllm.plugins.load_general_plugins()
        assert AttentionBackendEnum.CUSTOM.get_path().startswith("latentc.") and "latentc" not in sys.modules
        register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
        latentc_vllm.register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
    """)  # fmt: skip
    assert not done.returncode, done.stderr
