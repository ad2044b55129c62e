"""Debug logging to the `buildbeat` logger.

Importing `logging` would slow the start of every command. If nothing has imported it, no handler can exist either.
"""

import sys

_LOGGER_NAME = "buildbeat"


def log_debug(message: str, *args: object) -> None:
    """Log `message % args`. The caller must redact secrets."""
    if "logging" in sys.modules:
        import logging

        logging.getLogger(_LOGGER_NAME).debug(message, *args)


def enable_debug_logging() -> None:
    """Write each debug record to stderr, after the milliseconds that have elapsed since `logging` was imported."""
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("debug %(relativeCreated)6d ms  %(message)s"))
    logger = logging.getLogger(_LOGGER_NAME)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
