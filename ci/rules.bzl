"""The native C++ rules, with the project's warnings."""

_COPTS = [
    "-std=c++20",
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

# For the data path, which is many small functions. Packing their few stores into vectors costs more
# than it saves, and so does guessing which transport a virtual call goes to.
FAST = select({
    "//ci:sanitizer": [],
    "//ci:opt": ["-O3", "-fomit-frame-pointer", "-fno-plt", "-fno-tree-slp-vectorize", "-fno-devirtualize-speculatively", "-Wno-ignored-optimization-argument"],
    "//conditions:default": [],
})

def _join(name, srcs):
    """A file that includes them all. That compiles in a third of the time, and inlines more."""
    native.genrule(
        name = name + "_joined",
        outs = [name + "_joined.cc"],
        cmd = "printf '%s\\n' {} >$@".format(" ".join([
            "'#include \"./{}/{}\"'".format(native.package_name(), source)
            for source in srcs
        ])),
        tags = ["manual"],
    )
    return name + "_joined.cc"

def fl_library(name, srcs = [], copts = [], **kwargs):
    """A library. Its sources are compiled as one."""
    native.cc_library(
        # buildifier: disable=native-cc
        name = name,
        srcs = [_join(name, srcs)] if srcs else [],
        textual_hdrs = srcs,
        copts = _COPTS + ["-Wno-subobject-linkage"] + copts,
        **kwargs
    )

def fl_binary(name, copts = [], **kwargs):
    native.cc_binary(name = name, copts = _COPTS + copts, **kwargs)  # buildifier: disable=native-cc

def fl_test(name, srcs, deps = [], linkopts = [], **kwargs):
    """A googletest. Its sources are compiled as one, and without optimisation, in half the time."""

    # buildifier: disable=native-cc
    native.cc_library(name = name + "_sources", testonly = True, textual_hdrs = srcs)
    native.cc_test(
        # buildifier: disable=native-cc
        name = name,
        srcs = [_join(name, srcs)],
        copts = _COPTS + ["-O0", "-Wno-subobject-linkage"],
        linkopts = linkopts + ["-lgmock", "-lgtest_main", "-lgtest"],
        deps = deps + [name + "_sources"],
        **kwargs
    )
