"""The HTML report, built from what each notebook saved."""
