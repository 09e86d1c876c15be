# A tiny Llama learns, from random weights and wins alone, to find a digit in four guesses by following hints.
# It needs no file and no network.
task: grpo
output_dir: runs/guess_number

model:
  family: llama
  hidden_size: 32
  intermediate_size: 64
  num_key_value_heads: 2

environment: jaxprefix.rollouts.games.GuessNumber
environment_characters: "0123456789+-?"
environment_threads: false  # The game answers at once, so threads would only cost time.
max_turns: 4
max_turn_length: 1
max_completion_length: 12
data:
  max_eval_rows: 512

num_generations: 8
per_device_train_batch_size: 128
per_device_eval_batch_size: 128
entropy_coef: 0.04
token_budget: 1024

max_steps: 1000
learning_rate: 1e-3
lr_scheduler_type: constant
eval_steps: 100
save_steps: 500
logging_steps: 100
