"""One engine's life: `python -m tests.vllm_plugin.engine JOB RESULT`. An engine changes its process for good."""

import json
import random
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

SETTINGS = dict(
    attention_backend="CUSTOM", skip_tokenizer_init=True, dtype="float32", enforce_eager=True, max_model_len=128,
    max_num_batched_tokens=48, max_num_seqs=8, kv_cache_memory_bytes=8 << 20, disable_log_stats=False,
    compilation_config={"custom_ops": ["none"]},
)  # fmt: skip


def serve(folder, settings, prompts, tokens=5, cancelled=(), cache_scale=None):
    llm = LLM(folder, **SETTINGS | settings)
    if cache_scale:
        llm.collective_rpc("set_cache_scale", args=(cache_scale,))
    engine, draw, finished = llm.llm_engine, random.Random(0), []
    greedy = SamplingParams(max_tokens=tokens, temperature=0, logprobs=0, detokenize=False, ignore_eos=True)
    for number, prompt in enumerate(prompts):
        engine.add_request(str(number), {"prompt_token_ids": prompt}, greedy)
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.finished:
                finished.append(output)
            elif int(output.request_id) in cancelled and draw.random() < 0.5:
                engine.abort_request([output.request_id])
    requests = [
        dict(
            tokens=[*each.prompt_token_ids, *each.outputs[0].token_ids],
            logprobs=[
                step[token].logprob
                for step, token in zip(each.outputs[0].logprobs, each.outputs[0].token_ids, strict=True)
            ],
            cached=each.num_cached_tokens,
        )
        for each in finished
    ]
    return {"requests": requests, "counts": {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}}


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    result.write_text(json.dumps(serve(**json.loads(job.read_text()))))
