"""Exports expenses, each a day, a label and cents, as CSV."""

import csv
import io


def export(expenses):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["day", "label", "amount"])
    for day, label, cents in expenses:
        writer.writerow([day, label, f"{cents / 100:.2f}"])
    return text.getvalue()
