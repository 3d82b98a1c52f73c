"""The native C++ rules, with the project's warnings."""

_COPTS = [
    # Lets the compiler inline within a file, although the code is position-independent.
    "-fno-semantic-interposition",
    "-Wall",
    "-Wextra",
    "-Woverloaded-virtual",
    "-Wno-missing-field-initializers",
] + select({
    "//ci:werror": ["-Werror"],
    "//conditions:default": [],
})

def fl_library(name, **kwargs):
    native.cc_library(name = name, copts = _COPTS, **kwargs)  # buildifier: disable=native-cc

def fl_binary(name, **kwargs):
    native.cc_binary(name = name, copts = _COPTS, **kwargs)  # buildifier: disable=native-cc

def fl_test(name, linkopts = [], **kwargs):
    """A googletest. Tests are built without optimisation: they compile in half the time."""
    native.cc_test(
        # buildifier: disable=native-cc
        name = name,
        copts = _COPTS + ["-O0"],
        linkopts = linkopts + ["-lgmock", "-lgtest_main", "-lgtest"],
        **kwargs
    )
