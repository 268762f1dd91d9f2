"""Chooses the cases that a quick run takes from tests that are marked `sample(count)`."""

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


def left_out(items):
    """The cases beyond each test's count.

    The next case to keep is the one whose values its test, and then its file, has used least. So a
    file's tests take turns with the implementations, dtypes and reductions.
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
        for _ in range(min(count, len(cases))):
            ranks = {
                item: (
                    sum(in_test[x] for x in case),
                    sum(in_file[x] for x in case),
                    zlib.crc32(item.name.encode()),  # not always the first of a list
                )
                for item, case in cases.items()
            }
            chosen = cases.pop(min(ranks, key=ranks.get))
            in_test.update(chosen)
            in_file.update(chosen)
        yield from cases
