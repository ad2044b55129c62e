"""The hash-chained ledgers: their format, reader and writer."""
