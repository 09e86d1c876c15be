# Fine-tune wav2vec2 on your own recordings, in a few steps. For a real run, raise max_steps.
task: ctc
output_dir: runs/wav2vec2_ctc

model:
  source: facebook/wav2vec2-base-960h

data:
  train: data/speech/train.jsonl
  origin: your own recordings, listed in a manifest of audio_filepath and text

freeze_feature_encoder: true
time_mask_share: 0.025
per_device_train_batch_size: 2
max_steps: 8
learning_rate: 1e-5
logging_steps: 1
