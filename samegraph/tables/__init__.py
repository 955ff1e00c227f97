"""The building blocks of tables, shared by text, Markdown and HTML reports."""
