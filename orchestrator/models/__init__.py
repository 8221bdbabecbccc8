"""Stock transformers models, and how to drive them without padding."""
