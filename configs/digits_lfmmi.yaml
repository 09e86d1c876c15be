# A small encoder learns spoken digits from scratch, spelled in letters, with LF-MMI against a letter trigram.
task: lfmmi
output_dir: runs/digits_lfmmi

model:
  family: tdnn
  sampling_rate: 8000

data:
  train: data/fsdd/train.jsonl
  eval: data/fsdd/test.jsonl
  origin: https://github.com/Jakobovski/free-spoken-digit-dataset, listed in a manifest (takes 0 to 4 are the test set)

decode:
  ngram: 2  # Every transcript is one digit, so this allows exactly one.

per_device_train_batch_size: 32
max_steps: 1500
learning_rate: 2e-3
lr_scheduler_type: cosine
warmup_steps: 100
weight_decay: 0.01
eval_steps: 500
logging_steps: 100
