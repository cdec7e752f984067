"""A pytest plugin that starts the longest files first, so that no worker is left alone with one at the end."""

SLOWEST = ("test_html.py", "test_search.py", "test_studies.py", "test_matches_reference.py", "test_docs.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOWEST.index(item.path.name) if item.path.name in SLOWEST else len(SLOWEST))
