# What the commands that time, but decide nothing, take from the gate.
gate:
  max_waiting_share: 0.15  # as in decision.yaml: a measurement is repeated if a thread waited this long for a core
