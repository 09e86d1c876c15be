"""How completions are sampled for training, and how they are rewarded."""
