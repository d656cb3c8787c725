name: linear_bfloat16
shape: 128x1536x384  # MxNxK: MiniLM's feed-forward layer on 128 tokens
has_bias: true
