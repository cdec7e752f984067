"""Results as a person reads them.

Each command has a file here with its name. That file's `report` function turns the command's result into the blocks of
`blocks.py`, which `terminal.py` prints and `html.py` draws as a page. To add a line to both, yield one more block.
"""
