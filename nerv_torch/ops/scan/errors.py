"""Why a cell runs step by step."""


class Unsupported(Exception):
    """The compiled loops cannot run the cell. The message is for `Scan.explain`, and names the cause."""
