import json

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from jaxprefix.models.acoustic import convolutions
from jaxprefix.speech.audio import read_manifest
from tests.marks import long
from tests.runs import task_of
from tests.speech.tones import manifest
from tests.tiny import relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = {"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4, "C": 5}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
CONVOLUTIONS = {
    "conv_dim": (8, 6, 8, 6),
    "conv_kernel": (40, 5, 3, 2),
    "conv_stride": (20, 4, 2, 2),
    "num_conv_pos_embedding_groups": 4,
}
LARGE_LAYOUT = {
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
    "conv_bias": True,
    "num_conv_pos_embeddings": 5,
}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("wav2vec2", {"num_conv_pos_embeddings": 8}),
        ("hubert", LARGE_LAYOUT | {"feat_proj_layer_norm": False}),
        long("wav2vec2", LARGE_LAYOUT),
        long("hubert", {"num_conv_pos_embeddings": 8, "conv_bias": True}),
    ],
)
def test_a_padded_batch_matches_transformers_on_each_recording_alone(family, layout, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=6, **SIZES, **CONVOLUTIONS, **layout)
    peer = transformers.AutoModelForCTC.from_config(config).eval()
    for parameter in peer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    peer.save_pretrained(tmp_path / "peer")
    (tmp_path / "peer/vocab.json").write_text(json.dumps(TOKENS))
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(tmp_path / "peer")
    texts = ["ab", "Bca, ab!"]
    keys = {"model": {"source": str(tmp_path / "peer")}, "per_device_train_batch_size": 3, "num_masks": 0}
    task = task_of({"task": "ctc", "output_dir": "unused", "data": {"train": manifest(tmp_path, texts)}, **keys})
    model = task.initial_model()
    grads, _, report = task.step(model, task.initial_state(), 0)

    loss = 0
    extract = transformers.Wav2Vec2FeatureExtractor()
    for recording, labels in zip(read_manifest(tmp_path / "rows.jsonl"), ([3, 4], [4, 5, 3, 2, 3, 4]), strict=True):
        inputs = extract(recording.samples(16_000), sampling_rate=16_000, return_tensors="pt").input_values
        result = peer(inputs, labels=torch.tensor([labels]))
        scores = task._recognizer.scores(model, task._recognizer.inputs(recording))
        np.testing.assert_allclose(scores, result.logits[0].log_softmax(-1).detach(), atol=1e-4)
        loss += result.loss / 2
    loss.backward()
    assert report.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    wanted = {
        model.module.usual_name(name): x.grad.numpy() for name, x in peer.named_parameters() if x.grad is not None
    }
    assert relative_error(jp.to_hf_tensors(model, grads.params), wanted) < 2e-4

    task.save_model_files(RunFolder(tmp_path / "run"), model)
    jp.save_pretrained(model, tmp_path / "export", tokenizer_from=tmp_path / "run/model")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "export").feature_extractor.return_attention_mask
    exported = transformers.AutoModelForCTC.from_pretrained(tmp_path / "export")
    np.testing.assert_allclose(exported(inputs).logits.detach(), result.logits.detach(), atol=1e-6)
    np.testing.assert_allclose(
        jax.jit(model.module.logits)(model.params, inputs.numpy()), result.logits.detach(), atol=1e-4
    )


@pytest.mark.parametrize("length", [3, 4, 5, 6, 7])
def test_winograds_products_give_the_convolution_at_every_length(length):
    random = np.random.default_rng(length)
    x = random.normal(size=(2, length, 4)).astype(np.float32)
    weight = random.normal(size=(5, 4, 3)).astype(np.float32)
    expected = torch.conv1d(torch.tensor(x).mT, torch.tensor(weight), stride=2).mT
    convolve = jax.jit(convolutions.convolve, static_argnums=(2, 3))
    np.testing.assert_allclose(convolve(x, weight.T.reshape(12, 5), 3, 2), expected, atol=1e-5)
