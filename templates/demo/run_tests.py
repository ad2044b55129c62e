"""Runs the unittest tests and writes junit.xml, from which buildbeat reads the counts."""

import os
import sys
import time
import unittest
from xml.etree.ElementTree import Element, ElementTree, SubElement

report = Element("testsuite")


class JUnitResult(unittest.TextTestResult):
    def stopTest(self, test):
        super().stopTest(test)
        case = SubElement(report, "testcase", name=test.id())
        for failed_test, traceback in self.failures + self.errors:
            if failed_test is test:
                SubElement(case, "failure", message=traceback.strip().splitlines()[-1])
        time.sleep(float(os.environ.get("DEMO_PAUSE", 0)) / 2)


tests = unittest.defaultTestLoader.discover(".")
result = unittest.TextTestRunner(sys.stdout, verbosity=2, resultclass=JUnitResult).run(tests)
ElementTree(report).write("junit.xml")
sys.exit(not result.wasSuccessful())
