name: cumsum
shape: 32x50257  # GPT-2's sorted probabilities, for top-p sampling of 32 sequences
dim: -1
