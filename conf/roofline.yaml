defaults:
  - stability
  - common
  - _self_

run: null  # an optimize run's id, or last: its kernels are plotted under the ceilings that it recorded
refresh: false  # true measures again, where this machine's ceilings are already cached
ncu: false  # true also reads the hardware counters of the run's best kernels with Nsight Compute
