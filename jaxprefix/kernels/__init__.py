"""Products, attention and readout for each platform. Nothing here knows a model."""
