"""Data: from files to the batch of a step. Imports neither torch nor `orchestrator`."""
