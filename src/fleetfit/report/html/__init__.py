"""Results as one self-contained page. docs/report.md says how to add a section or a kind of page."""
