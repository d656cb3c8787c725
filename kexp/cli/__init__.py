"""The command line: Hydra, help, sweeps, progress and tables. Every decision is made in `kexp.workflows`."""
