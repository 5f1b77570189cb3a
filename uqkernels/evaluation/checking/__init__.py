"""`uqkernels check` for a table: reading the texts, storing their verdicts, and a report that needs no labels."""
