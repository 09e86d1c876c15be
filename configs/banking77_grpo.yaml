# SmolLM2-135M-Instruct learns ten of BANKING77's intents. Every query follows the same block of twenty examples.
task: grpo
output_dir: runs/banking77_grpo

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/banking77/train.csv
  eval: data/banking77/test.csv
  origin: https://github.com/PolyAI-LDN/task-specific-datasets/tree/master/banking_data
  keep:
    category:  # The first ten of categories.json.
      - card_arrival
      - card_linking
      - exchange_rate
      - card_payment_wrong_exchange_rate
      - extra_charge_on_statement
      - pending_cash_withdrawal
      - fiat_currency_support
      - card_delivery_estimate
      - automatic_top_up
      - card_not_working
  prompt: "Query: {{ text.split() | join(' ') }}\nIntent:"
  answer: "{{ category | replace('_', ' ') }}"
  few_shot: 2
  few_shot_per: category

reward_funcs: [exact_match]
stop_strings: ["\n"]
max_completion_length: 8
num_generations: 16
per_device_train_batch_size: 512
temperature: 1.2
token_budget: 2048

max_steps: 40
learning_rate: 3e-5
lr_scheduler_type: linear
save_steps: 20
save_total_limit: 2
