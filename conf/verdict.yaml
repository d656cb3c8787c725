# How a changed model is judged.
defaults:
  - decision
  - _self_

baselines: [eager, compile]  # onnxruntime may be added; the gate decides against eager alone
rewrites: together  # go through the gate as one; each takes a decision apiece, and none leaves them out
pack: true  # false takes no second copy of the weights, and is slower
precision: exact  # of linear layers on a CPU: exact, bfloat16, int8, or auto for the fastest mix that is accurate enough
accuracy:  # the gate for any precision but exact
  inputs: null  # 100 or more real ones: a file like `inputs`, or for model=python a function like run; null is those
  loss: auto  # cosine for embeddings, kl for logits, or package.module:function of (output, the original's output)
  max_loss: null  # 0.001 for cosine and 0.005 for kl, which docs/precision.md explains; your own loss needs one
