"""Tasks whose samples are pictures."""
