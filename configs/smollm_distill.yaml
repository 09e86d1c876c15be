# SmolLM2-360M-Instruct teaches SmolLM2-135M-Instruct to answer a bank's customers, from their queries alone.
task: distill
output_dir: runs/smollm_distill

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: data/banking77/train.csv
  eval: data/banking77/test.csv
  origin: https://github.com/PolyAI-LDN/task-specific-datasets/tree/master/banking_data
  keep:
    category: [card_arrival, card_linking, card_delivery_estimate, card_not_working]
  chat: true
  instruction: You are a bank's support agent. Apologise for the trouble, then tell the customer what to do next.
  prompt: "{{ text.split() | join(' ') }}"

max_completion_length: 24
per_device_train_batch_size: 32

max_steps: 24
learning_rate: 1e-4
lr_scheduler_type: linear
warmup_steps: 2
