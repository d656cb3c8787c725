"""Checks, before each call, that nothing which a trace depended on has changed."""
