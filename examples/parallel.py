"""Expert parallelism and a sharded cache, on an unmodified model with random weights.

    torchrun --standalone --nproc-per-node 2 examples/parallel.py

Each rank takes a GPU of its own if there are any, and otherwise the ranks run on the CPU over gloo. transformers needs
`accelerate` to load a distributed model.
"""

import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers.distributed import DistributedConfig

import latentc
from latentc.runtime.parallel import ShardedCache, measure_traffic

CONFIG = dict(
    vocab_size=512, hidden_size=128, num_hidden_layers=1, first_k_dense_replace=0, num_attention_heads=8,
    num_key_value_heads=8, q_lora_rank=64, kv_lora_rank=64, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=32,
    n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, n_group=1, topk_group=1, initializer_range=0.1,
)  # fmt: skip
PROMPT, STEPS = 200, 4


@torch.no_grad()
def main() -> None:
    ranks, device = int(os.environ["WORLD_SIZE"]), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and ranks > torch.cuda.device_count():
        raise SystemExit(f'{ranks} ranks need {ranks} GPUs; set CUDA_VISIBLE_DEVICES="" to run on the CPU')
    mesh = init_device_mesh(device, (ranks,))

    # The same seed gives every rank the same weights, and the same model in one process to compare with.
    torch.manual_seed(0)
    whole = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**CONFIG)).eval()
    plan = {"ep_size": ranks} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    model = transformers.DeepseekV3ForCausalLM.from_pretrained(
        None,
        config=transformers.DeepseekV3Config(**CONFIG),
        state_dict=whole.state_dict(),
        distributed_config=DistributedConfig(tp_size=ranks, **plan),
        experts_implementation="grouped_mm",
    )
    history = torch.randint(CONFIG["vocab_size"], (1, PROMPT)).to(device)
    whole.to(device)

    cache = ShardedCache(model, max_tokens=4096, max_length=512, mesh=mesh, interleave=16)
    cache.add("request")
    logits = model(history, **cache.prepare({"request": PROMPT}).inputs()).logits[:, -1]
    model.compile(backend="latentc")
    lines = [f"each of {ranks} ranks stores {sum(pool.nbytes for pool in cache.buffers())} bytes of the cache"]
    with latentc.record() as reports:
        for _ in range(STEPS):
            token = logits.argmax(-1, keepdim=True)
            history = torch.cat([history, token], 1)
            with measure_traffic() as sent:
                logits = model(token, **cache.prepare({"request": 1}).inputs()).logits[:, -1]
            torch.testing.assert_close(logits, whole(history).logits[:, -1], atol=1e-3, rtol=0)
            lines.append(f"{history.shape[1]} tokens: equal to one process; latentc's ops sent {sent.total()} bytes")
    if mesh.get_local_rank() == 0:
        print(*reports, *lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
