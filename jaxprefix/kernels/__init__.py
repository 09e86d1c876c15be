"""Matrix products, attention and readout for each platform. Nothing here depends on a model."""
