"""Trace models from other projects, and compare with what their own layer classes say."""
