from report.browser import page, report  # noqa: F401
