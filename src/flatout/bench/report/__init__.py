"""Results in a terminal, as a page, as Markdown, as CSV and as images."""
