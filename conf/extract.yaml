defaults:
  - serving
  - targets
  - stability
  - common
  - _self_

run: last  # a profile run's id; its model, inputs and device hold unless you give them
