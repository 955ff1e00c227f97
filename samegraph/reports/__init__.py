"""Turns results into text, Markdown, HTML, CSV and trace files, and compares runs."""
