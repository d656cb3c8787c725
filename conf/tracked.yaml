# Where runs go. All output lies in the run folder, so Hydra itself is told to write nothing.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

tracking:
  uri: null  # null is MLFLOW_TRACKING_URI, or else mlruns/mlflow.db
  experiment: null  # null is MLFLOW_EXPERIMENT_NAME, or else kexp
  sweep: null  # a name that groups runs; under -m, null is the time of the start

hydra:
  output_subdir: null
  run: {dir: .}
  sweep: {dir: mlruns/sweeps, subdir: .}  # each multirun is given a folder of its own in there
