workspace(name = "fenceline")

# Bazel downloads these rule sets even for a plain cc_test. The stand-ins forward to the
# native rules, so a build needs no network. See third_party/bazel/README.md.
[local_repository(
    name = name,
    path = "third_party/bazel/" + name,
) for name in [
    "bazel_skylib",
    "remote_coverage_tools",
    "rules_cc",
    "rules_java",
    "rules_python",
]]
