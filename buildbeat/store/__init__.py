"""Every stored format: ledgers, the Work's files, locks and the history index."""
