# SmolLM2-135M-Instruct learns to answer "What is Nina's boss's city?" by calling boss("Nina"), and then city() on the
# result. Every question follows the same two worked examples. The evaluation asks about people that training never meets.
task: grpo
output_dir: runs/tool_use

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template_path: bundled:brief_tools  # The model's own template cannot write tools.

data:
  train: generated:directory/train
  eval: generated:directory/eval
  max_eval_rows: 64

tools:
  - jaxprefix.data.directory.boss
  - jaxprefix.data.directory.friend
  - jaxprefix.data.directory.city
  - jaxprefix.data.directory.job
  - jaxprefix.data.directory.pet
reward_funcs: [exact_match, jaxprefix.data.directory.right_calls]
max_turns: 3
max_turn_length: 20
max_completion_length: 80
temperature: 0.7
scale_rewards: none  # A half-right episode then counts for less than a right one, also when it is its group's best.
num_generations: 4
per_device_train_batch_size: 32
token_budget: 512
activation_checkpointing: true  # With token_budget, this keeps the run small enough for a laptop.

max_steps: 8
learning_rate: 1e-5
lr_scheduler_type: linear
logging_steps: 1
log_completions: true
