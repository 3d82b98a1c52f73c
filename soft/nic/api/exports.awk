# Makes from exports.txt the linker's version script (-v make=map), or the functions that refuse
# (-v make=stubs). `-v only=PREFIX` makes a script with just those versions, and no symbols.
BEGIN {
  if (make == "stubs") {
    print "#include \"soft/nic/log.h\""
    print "using fenceline::nic::Unsupported;"
    print "extern \"C\" {"
    body["null"] = "void* %s() { return Unsupported(\"%s\"); }\n"
    body["errno"] = "int %s() { return Unsupported(\"%s\"); }\n"
    body["minus-one"] = "long %s() { return Unsupported(\"%s\").MinusOne(); }\n"
    body["negated"] = "long %s() { return -int{Unsupported(\"%s\")}; }\n"
  }
}
/^#/ || NF == 0 { next }
{
  if (!($1 in symbols)) order[++count] = $1
  symbols[$1] = symbols[$1]
  for (i = 3; i <= NF; ++i) {
    symbols[$1] = symbols[$1] " " $i ";"
    if (make == "stubs" && $2 != "works") printf body[$2], $i, $i
  }
}
END {
  if (make == "stubs") print "}"
  for (i = 1; make == "map" && i <= count; ++i) {
    version = order[i]
    if (version == "ANY" || (only != "" && index(version, only) != 1)) continue
    listed = only == "" && symbols[version] != "" ? "global:" symbols[version] : ""
    # What is neither listed nor C++ has no version, and so matches any that is defined here.
    print version " { " listed (hidden++ ? "" : " local: _Z*;") " };"
  }
}
