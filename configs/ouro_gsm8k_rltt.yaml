# RLTT on the published Ouro-1.4B, with the settings of the RLTT authors' launch script. It is meant for an accelerator
# of 80 GB, and has not been run on those weights. A token's keys and values take 1.6 MB, over 96 visits to layers.
task: rltt
output_dir: runs/ouro_gsm8k_rltt

model:
  source: ByteDance/Ouro-1.4B

data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  max_eval_rows: 128
  origin: https://github.com/openai/grade-school-math/tree/master/grade_school_math/data
  prompt: "Question: {{ question }}\nAnswer:"
  few_shot: 3

reward_funcs: [numeric_answer]
stop_strings: ["\n\n"]
max_completion_length: 256
num_generations: 8
per_device_train_batch_size: 16
per_device_eval_batch_size: 16
token_budget: 1024

depth_weighting: exit_distribution
beta: 0.001

max_steps: 500
learning_rate: 1e-6
lr_scheduler_type: constant
weight_decay: 0.1
max_grad_norm: 0.1
save_steps: 100
save_total_limit: 2
