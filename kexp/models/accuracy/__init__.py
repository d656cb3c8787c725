"""Verifies a changed model against eager."""
