"""OpenSandbox's clients, unchanged, against the lifecycle API."""
