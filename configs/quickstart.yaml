# A tiny Llama learns, from random weights and rewards alone, to name the most common of six digits.
# It needs no file and no network.
task: grpo
output_dir: runs/quickstart

model:
  family: llama
  num_key_value_heads: 2

data:
  train: generated:most_common_digit/train
  eval: generated:most_common_digit/eval

# The right digit earns the second reward; stopping after it earns the first too.
reward_funcs: [exact_match, numeric_answer]
num_generations: 16
per_device_train_batch_size: 512
max_completion_length: 2
token_budget: 1024

max_steps: 200
learning_rate: 1e-3
lr_scheduler_type: constant
eval_steps: 50
save_steps: 100
logging_steps: 50
