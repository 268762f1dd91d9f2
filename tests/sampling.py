"""Thins out the grids of cases of tests that are marked `sample(count)`."""

import collections
import inspect
import zlib


def _arguments(item):
    """The pairs of a parameter and its value that make up a case, of pytest's or of absl's."""
    if hasattr(item, "callspec"):
        case = item.callspec.params
    else:
        case = inspect.getclosurevars(item.function).nonlocals.get("testcase_params", ())
    if not isinstance(case, dict):
        case = dict(enumerate(case if isinstance(case, tuple | list) else [case]))
    return {(name, repr(value)) for name, value in case.items()}


def beyond_samples(items):
    """For each case beyond its test's count, whether it brings a value that no earlier one has.

    The next case is the one whose values its test, and then its file, has used least. So a file's
    tests take turns with the implementations, dtypes and reductions.
    """
    tests = collections.defaultdict(dict)
    for item in items:
        marker = item.get_closest_marker("sample")
        if marker and marker.args != (None,):
            test = item.path, item.cls, inspect.unwrap(item.function), *marker.args
            tests[test][item] = _arguments(item)

    in_files = collections.defaultdict(collections.Counter)
    for (path, *_, count), cases in tests.items():
        in_test, in_file = collections.Counter(), in_files[path]
        for number in range(len(cases)):
            ranks = {
                item: (
                    sum(in_test[x] for x in case),
                    sum(in_file[x] for x in case),
                    zlib.crc32(item.name.encode()),  # not always the first of a list
                )
                for item, case in cases.items()
            }
            item = min(ranks, key=ranks.get)
            case = cases.pop(item)
            is_new = not case or not case <= in_test.keys()
            if number >= count:
                yield item, is_new
            if number < count or is_new:
                in_test.update(case)
            if number < count:
                in_file.update(case)
