# SmolLM2-135M-Instruct learns to pick among ten of BANKING77's intents, with the prompt of banking77_grpo.
task: choice
output_dir: runs/banking77_choice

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

choices:
  - card arrival
  - card linking
  - exchange rate
  - card payment wrong exchange rate
  - extra charge on statement
  - pending cash withdrawal
  - fiat currency support
  - card delivery estimate
  - automatic top up
  - card not working
stop_strings: ["\n"]
per_device_train_batch_size: 24
per_device_eval_batch_size: 32
token_budget: 2048

max_steps: 34
learning_rate: 8e-5
lr_scheduler_type: linear
warmup_steps: 2
