"""Traces modules into graphs, with the guards under which each graph holds."""
