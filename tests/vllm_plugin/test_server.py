"""`vllm serve` with one flag streams transformers' tokens to OpenAI's client."""

import os
import socket
import subprocess
import sys
import time

import pytest
import tokenizers
import torch
import transformers

from tests import families
from tests.vllm_plugin.test_engine import ENVIRONMENT, NO_EXPERTS, PROMPTS

openai = pytest.importorskip("openai")
pytest.importorskip("vllm")
FOR_A_CPU = [
    "--dtype=float32", "--enforce-eager", "--max-model-len=128", "--max-num-batched-tokens=48", "--max-num-seqs=8",
    "--kv-cache-memory-bytes=8M", '--compilation-config={"custom_ops": ["none"]}',
]  # fmt: skip


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.fixture
def model(tmp_path):
    model = families.build("deepseek_v3", **NO_EXPERTS)
    model.save_pretrained(tmp_path)
    vocabulary = {text_of([token]): token for token in range(model.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return model


@pytest.fixture
def client(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--attention-backend", "CUSTOM",
        "--served-model-name=tiny", "--host=127.0.0.1", f"--port={port}", *FOR_A_CPU,
    ]  # fmt: skip
    log = tmp_path / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
            yield client
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
def test_a_completion_is_streamed_after_another_client_hung_up(model, client):
    def stream(prompt, tokens):
        return client.completions.create(
            model="tiny", prompt=text_of(prompt), max_tokens=tokens, temperature=0, logprobs=0, stream=True,
            extra_body={"ignore_eos": True},
        )  # fmt: skip

    with stream(PROMPTS[0], 100) as abandoned:
        next(abandoned)
    pieces = [chunk.choices[0] for chunk in stream(PROMPTS[1], 6)]

    prompt = torch.tensor([PROMPTS[1]])
    want = model.generate(prompt, max_new_tokens=6, eos_token_id=None, do_sample=False)
    assert len(pieces) > 1
    assert "".join(piece.text for piece in pieces).strip() == text_of(want[0, -6:].tolist())
    torch.testing.assert_close(
        torch.tensor([each for piece in pieces for each in piece.logprobs.token_logprobs]),
        model(want[:, :-1]).logits[0, -6:].log_softmax(-1).amax(-1),
        atol=2e-4,
        rtol=0,
    )
