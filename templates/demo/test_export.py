import unittest
from datetime import date

from expenses import export


class Export(unittest.TestCase):
    def test_has_a_header(self):
        self.assertEqual(export([]), "day,label,amount\n")

    def test_writes_cents_as_an_amount(self):
        self.assertIn("2025-03-01,tea,3.50", export([(date(2025, 3, 1), "tea", 350)]))

    def test_quotes_a_comma(self):
        self.assertIn('"tea, green"', export([(date(2025, 3, 1), "tea, green", 350)]))
