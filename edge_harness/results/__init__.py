"""Records, the history file, verdicts, comparisons and reports."""
