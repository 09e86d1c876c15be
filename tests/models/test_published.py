"""Published weights, which are downloaded."""

import jax
import numpy as np
import optax
import pytest

import jaxprefix as jp
from tests.tiny import relative_error

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the capital of France?"
ANSWERS = ["It is Paris, on the Seine.", "Paris, my dear friend, is what you seek."]


@pytest.mark.long
def test_granite_agrees_with_transformers_and_an_adapter_lowers_its_loss():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE, padding_side="right")
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    rows = tokenizer([prompt + answer for answer in ANSWERS], padding=True, return_tensors="np")
    tokens = rows["input_ids"]
    is_answer = np.arange(tokens.shape[1])[None] >= len(tokenizer(prompt)["input_ids"])
    scored = is_answer & (rows["attention_mask"] == 1)

    peer = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with torch.no_grad():
        wanted = peer(torch.tensor(tokens)).logits.numpy()
    del peer
    base = jp.load_pretrained(GRANITE)
    error = relative_error(base.logits(tokens), wanted)
    assert error < 1e-4

    model = jp.add_lora(jax.random.key(0), base)
    optimizer = optax.sgd(0.05)
    state = optimizer.init(model.params)
    cotangent = np.float32(-1 / scored.sum()) * scored
    losses = []
    for _ in range(5):
        replay = jp.score(model, tokens, scored)
        losses.append(float((replay.logprobs * cotangent).sum()))
        model, state, _ = jp.apply_gradients(model, replay.backward(model, cotangent), optimizer, state)
    print(f"The logits differ by {error:.1e}. The losses are {np.round(losses, 3)}.")

    log_p = jax.nn.log_softmax(wanted[:, :-1])
    wanted_logprobs = np.take_along_axis(np.asarray(log_p), tokens[:, 1:, None], axis=-1)[..., 0]
    assert losses[0] == pytest.approx((wanted_logprobs * cotangent[:, 1:]).sum(), rel=1e-4)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.9 * losses[0]
