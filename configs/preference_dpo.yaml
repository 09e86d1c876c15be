# SmolLM2-135M-Instruct learns to prefer the better of two answers. Rows may have any of TRL's or OpenAI's shapes.
task: dpo
output_dir: runs/preference_dpo

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/preference/llmbar_conversational.jsonl
  origin: https://github.com/princeton-nlp/LLMBar (Natural), as one prompt, chosen and rejected a line

per_device_train_batch_size: 4
max_steps: 12
learning_rate: 1e-5
beta: 0.1
logging_steps: 1
