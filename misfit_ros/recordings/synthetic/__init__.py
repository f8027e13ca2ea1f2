"""Procedural terrain and people for the synthetic flight in `recordings.flight`."""
