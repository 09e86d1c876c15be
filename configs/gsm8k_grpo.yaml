# Grade-school maths as a chat, after four worked examples. A 135M model solves few of these problems:
# the config shows the recipe in a few steps. For a real run, raise max_steps and use a larger model.
task: grpo
output_dir: runs/gsm8k_grpo

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  max_eval_rows: 16
  origin: https://github.com/openai/grade-school-math/tree/master/grade_school_math/data
  chat: true
  instruction: "Solve the problem step by step. End with #### and the final number."
  prompt: "{{ question }}"
  few_shot: 4

reward_funcs: [numeric_answer]
max_completion_length: 128
num_generations: 8
per_device_train_batch_size: 32
per_device_eval_batch_size: 16

max_steps: 4
learning_rate: 1e-6
lr_scheduler_type: constant
logging_steps: 1
