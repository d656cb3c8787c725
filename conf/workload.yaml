# What the commands that work on one op share.
defaults:
  - _self_
  - op: layernorm

op:
  inputs: null  # a .safetensors, .npz or .pt file of tensors named as in the signature; it sets shape and dtype
shape: null  # 2048x768, or a list such as [1x768,128x768]; null is the op's own, from a real model, with 8 times the batch on CUDA
dtype: float32
level: quick  # of validation; full adds more seeds and calls, random shapes, and more than 2^31 elements
backward: false  # true also validates every gradient, and times forward and backward together
