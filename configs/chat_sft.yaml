# SmolLM2-135M-Instruct learns the assistant's side of coffee orders. Each row is {"messages": [...]}.
task: sft
output_dir: runs/chat_sft

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/chat/coffee_messages.jsonl
  hold_out: 32  # Unless data.eval is set.
  origin: https://github.com/google-research-datasets/Taskmaster (TM-4-2024), as one list of messages a line

per_device_train_batch_size: 8
max_steps: 12
learning_rate: 5e-5
logging_steps: 1
