"""What a skilled PyTorch user would write to share a prompt by hand, with transformers, and for CTC."""

import contextlib
import copy
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
import transformers

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
USABLE = jax.default_backend() == "cpu" or (DEVICE == "cuda" and torch.cuda.is_available())


@contextlib.contextmanager
def _running(bf16: bool = False) -> Iterator[None]:
    with torch.device(DEVICE), torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
        yield


def ctc(logits: np.ndarray, labels: np.ndarray) -> Callable[[], tuple[float, torch.Tensor]]:
    """A function that gives the summed loss and its gradient. Reading the loss last waits for the device."""
    scores = torch.tensor(np.asarray(logits), device=DEVICE, requires_grad=True)
    targets = torch.tensor(labels, device=DEVICE)
    lengths = [logits.shape[1]] * len(logits), [labels.shape[1]] * len(logits)

    def run() -> tuple[float, torch.Tensor]:
        log_p = scores.log_softmax(-1).transpose(0, 1)
        loss = torch.nn.functional.ctc_loss(log_p, targets, *lengths, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, scores)
        return loss.item(), gradient

    return run


class Peer:
    def __init__(self, source: str, dtype: str = "float32") -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(DEVICE)

    def cached(self, tokens: np.ndarray, cotangent: np.ndarray, prompt: int, bf16: bool) -> None:
        """The prompt is run once, and its cache, which autograd follows, is repeated for the completions."""
        with _running(bf16):
            ids = torch.tensor(tokens)
            first = self.model(ids[:1, :prompt], use_cache=True, logits_to_keep=1)
            first.past_key_values.batch_repeat_interleave(len(ids))
            rest = self.model(ids[:, prompt:-1], cache=first.past_key_values).logits
        self._backward(first.logits, rest, ids[:, prompt:], cotangent[:, prompt:])

    def packed(self, tokens: np.ndarray, cotangent: np.ndarray, prompt: int, bf16: bool) -> None:
        """The prompt and all completions are one row, under a mask of its queries by its keys."""
        with _running(bf16):
            ids = torch.tensor(tokens)
            count, length = tokens[:, prompt:-1].shape
            row = torch.cat([ids[0, :prompt], ids[:, prompt:-1].flatten()])[None]
            owner = torch.cat([torch.full((prompt,), -1), torch.arange(count).repeat_interleave(length)])
            mask = ((owner[None] < 0) | (owner[None] == owner[:, None])).tril()[None, None]
            positions = torch.cat([torch.arange(prompt), prompt + torch.arange(length).repeat(count)])[None]
            options = {"use_cache": False, "logits_to_keep": count * length + 1}
            logits = self.model(row, attention_mask=mask, position_ids=positions, **options).logits
        self._backward(
            logits[:, :1], logits[0, 1:].unflatten(0, (count, length)), ids[:, prompt:], cotangent[:, prompt:]
        )

    def gradient(self) -> dict[str, np.ndarray]:
        return {name: parameter.grad.cpu().numpy() for name, parameter in self.model.named_parameters()}

    @torch.no_grad()
    def prefill(self, prompt: np.ndarray, rows: int) -> object:
        """The cache of all but the prompt's last token, which `generate` needs to begin from."""
        with _running():
            cache = self.model(torch.tensor(prompt[None, :-1]), use_cache=True, logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(rows)
        return cache

    def generate(self, prompt: np.ndarray, cache: object, rows: int, length: int) -> np.ndarray:
        with _running():
            ids = torch.tensor(np.tile(prompt, (rows, 1)))
            options = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "eos_token_id": None, "pad_token_id": 0}
            drawn = self.model.generate(ids, attention_mask=torch.ones_like(ids), cache=copy.deepcopy(cache), **options)
        assert drawn.shape == (rows, len(prompt) + length)
        return drawn.cpu().numpy()

    @torch.no_grad()
    def logprobs(self, tokens: np.ndarray, last: int) -> np.ndarray:
        """Score the `last` tokens of whole rows."""
        with _running():
            ids = torch.tensor(tokens)
            logits = self.model(ids[:, :-1], logits_to_keep=last, use_cache=False).logits
            return logits.log_softmax(-1).gather(-1, ids[:, -last:, None])[..., 0].cpu().numpy()

    def _backward(self, first: torch.Tensor, rest: torch.Tensor, targets: torch.Tensor, cotangent: np.ndarray) -> None:
        self.model.zero_grad()
        log_p = torch.cat([first.expand(len(rest), -1, -1), rest], dim=1).float().log_softmax(-1)
        (log_p.gather(-1, targets[..., None])[..., 0] * torch.tensor(cotangent, device=DEVICE)).sum().backward()
        next(self.model.parameters()).grad[0, 0].item()  # Waits for the device.
