"""The plots that workflows store with their runs."""
