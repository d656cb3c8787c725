defaults:
  - workload
  - decision
  - family: auto
  - common
  - _self_

baselines: [eager, compile]  # also files, such as liger.py or liger.py:name, which are validated first
resume: true  # go on from a killed run of the same configuration
candidate: null  # your own kernel in place of kexp's: k.py, k.py:name, or a folder of such files
study: null  # a name under which the best kernel and the gate's alpha budget carry over between runs
incumbent: eager  # what a candidate must beat at first; `default` is the kernel that a model gets with no search
max_memory_rise: null  # 0.1 promotes nothing whose peak memory is more than 10% over eager's
hypothesis:  # whatever is left null is derived from a cost model
  kind: null  # compute, memory, dispatch or fusion
  statement: null
  predicted_speedup: null  # over eager
