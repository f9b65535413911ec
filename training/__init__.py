"""What the cost model is trained on. Run from the repository's root."""
