name: reduce
shape: 16x128x768  # BERT-base's hidden states, pooled over their tokens
dim: 1
kind: mean  # or sum, amax, amin, logsumexp, argmax, argmin
