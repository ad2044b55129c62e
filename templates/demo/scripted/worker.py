"""Simulates an AI agent for one task. It makes two deliberate mistakes."""

import json
import os
import runpy
import sys
import time
from datetime import date
from pathlib import Path

ROLE = sys.argv[1]
WORKER_INPUT = json.loads(os.environ["BUILDBEAT_INPUT"])

FILTER_TESTS = """\
import unittest
from datetime import date

from expenses import export

MARCH = [(date(2025, 3, day), f"day {day}", 100) for day in (1, 15, 31)]


class DateFilter(unittest.TestCase):
    def test_excludes_earlier_days(self):
        self.assertNotIn("day 1,", export(MARCH, since=date(2025, 3, 15)))

    def test_excludes_later_days(self):
        self.assertNotIn("day 31", export(MARCH, until=date(2025, 3, 15)))

    def test_includes_the_last_day(self):
        self.assertIn("day 31", export(MARCH, until=date(2025, 3, 31)))
"""
RANGE_TESTS = """\
import unittest
from datetime import date

from expenses import export


class Range(unittest.TestCase):
    def test_rejects_reversed_dates(self):
        with self.assertRaises(ValueError):
            export([], since=date(2025, 3, 2), until=date(2025, 3, 1))
"""


def print_progress(message):
    print(f"[scripted {ROLE}] {message}", flush=True)
    time.sleep(float(os.environ.get("DEMO_PAUSE", 0)))


def edit_source(old_text, new_text):
    source = Path("expenses.py")
    source.write_text(source.read_text().replace(old_text, new_text))


def run_builder():
    print_progress("reading the plan")
    print_progress("reading expenses.py")
    print_progress("editing expenses.py: export() takes since and until")
    edit_source("import io\n", "import io\nfrom datetime import date\n")
    edit_source("def export(expenses):", "def export(expenses, since=date.min, until=date.max):")
    edit_source("        writer.writerow([day", "        if since <= day < until:\n            writer.writerow([day")
    print_progress("writing test_filter.py")
    Path("test_filter.py").write_text(FILTER_TESTS)


def run_fixer():
    if WORKER_INPUT.get("revisions"):
        print_progress("this script cannot apply a revision as an agent would, so it changes nothing")
    elif WORKER_INPUT.get("findings"):
        print_progress(f"the review found: {WORKER_INPUT['findings'][0]['summary']}")
        print_progress("editing expenses.py: reject a reversed range")
        edit_source(
            "    text = io", '    if since > until:\n        raise ValueError("since is after until")\n    text = io'
        )
        print_progress("writing test_range.py")
        Path("test_range.py").write_text(RANGE_TESTS)
    else:
        for test in WORKER_INPUT["failure"].get("failingTests", []):
            print_progress(f"failed: {test.partition(':')[0]}")
        print_progress("the last day is excluded")
        print_progress("editing expenses.py: < becomes <=")
        edit_source("day < until", "day <= until")


def run_reviewer():
    print_progress("reading the diff")
    print_progress("trying a range that ends before it starts")
    try:
        runpy.run_path("expenses.py")["export"]([], since=date(2025, 3, 2), until=date(2025, 3, 1))
    except ValueError:
        findings = []
    else:
        findings = [{"severity": "P1", "summary": "reversed dates export nothing", "file": "expenses.py", "line": 8}]
    print_progress("it exports nothing and raises no error: P1" if findings else "it is rejected: no findings")
    Path(os.environ["BUILDBEAT_OUTPUT"]).write_text(json.dumps({"status": "succeeded", "findings": findings}))


{"builder": run_builder, "fixer": run_fixer, "reviewer": run_reviewer}[ROLE]()
