"""JUnit XML: a suite for each action, and a case for each device and repetition."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from starloom.text import printable
from starloom.validate.results import Outcome, Report

_TAGS = {"failed": "failure", "skipped": "skipped", "interrupted": "error", "not run": "error"}


def as_xml(report: Report) -> str:
    root = Element("testsuites", name="starloom validate", time=f"{report.seconds:.3f}")
    root.extend(map(_suite, report.outcomes))
    if not report.passed and root.find(".//failure") is None and root.find(".//error") is None:
        # Readers take a file of skips for a pass.
        suite = SubElement(root, "testsuite", name="verdict")
        _case(suite, "verdict", "run", "failed", report.verdict, 0)
    for element in (*root, root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(count, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(outcome: Outcome) -> Element:
    action = outcome.action
    suite = Element("testsuite", name=printable(action.name))
    group = f"{action.module}.{action.name}"
    if not outcome.results:
        _case(suite, group, "all devices", outcome.status, outcome.reason or outcome.status, 0)
    for result in outcome.deciding:
        name = result.place + (f" #{result.repeat + 1}" if outcome.results[-1].repeat else "")
        message = "; ".join(result.reasons) or result.status
        case = _case(suite, group, name, result.status, message, result.run_s)
        if (figure := result.figure(action)) is not None:
            SubElement(case, "system-out").text = f"{figure:.6g} {action.unit}, {result.speed}"
    return suite


def _case(suite: Element, group: str, name: str, status: str, why: str, seconds: float) -> Element:
    names = {"classname": printable(group), "name": printable(name), "time": f"{seconds:.3f}"}
    case = SubElement(suite, "testcase", names)
    if status in _TAGS:
        SubElement(case, _TAGS[status], message=printable(why))
    return case
