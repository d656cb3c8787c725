name: argmax
shape: 32x50257  # GPT-2's logits, for greedy decoding of 32 sequences
dim: -1
