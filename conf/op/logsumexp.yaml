name: logsumexp
shape: 32x50257  # GPT-2's logits of 32 tokens
