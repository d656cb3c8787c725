name: bmm
shape: 12x256x256x64  # BxMxNxK: the attention scores of BERT-base on 256 tokens
