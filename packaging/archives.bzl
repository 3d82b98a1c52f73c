"""The archives of some libraries and of all that they depend on."""

def _archives(context):
    files = [
        library.pic_static_library or library.static_library
        for dependency in context.attr.deps
        for entry in dependency[CcInfo].linking_context.linker_inputs.to_list()
        for library in entry.libraries
    ]
    return [DefaultInfo(files = depset(files))]

archives = rule(implementation = _archives, attrs = {"deps": attr.label_list(providers = [CcInfo])})
