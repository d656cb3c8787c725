"""What each command does, as a function: a typed config in, an `Outcome` out. Nothing here prints or needs Hydra.

config = configure(CheckConfig, {"op": "softmax", "candidate": "k.py"})
passed = check(config).result["passed"]
"""
