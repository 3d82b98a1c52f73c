#include "bindings/python/native/interruptibly.h"

namespace fenceline::python {
namespace {

// For the interpreter's exit, and guarded by the GIL. Never destroyed, as daemon threads outlive
// static objects.
std::vector<std::weak_ptr<Handle<Directory>>>& Directories() {
  static auto* const directories = new std::vector<std::weak_ptr<Handle<Directory>>>();
  return *directories;
}

// Otherwise one that a daemon thread holds would keep its name, and its thread would run into the
// destructors of libcurl's static objects.
void CloseDirectories() {
  const auto directories = std::exchange(Directories(), {});
  const WithoutGil released;
  for (const auto& weak : directories) {
    if (const Shared<Directory> directory = weak.lock()) directory->Destroy();
  }
}

Ending EndingOfDirectory(const SignalPtr& news, std::initializer_list<PortPtr> ports) {
  std::vector<CallbacksPtr> all;
  for (const PortPtr& port : ports) {
    if (port != nullptr) all.push_back(CallbacksOf(port));
  }
  // No peer waits for these callbacks, so there is no reason to let one finish first.
  return {.after =
              [all, news] {
                for (const CallbacksPtr& callbacks : all) callbacks->Withdraw();
                news->Fire();
              },
          .wait =
              [all] {
                for (const CallbacksPtr& callbacks : all) callbacks->Wait();
              }};
}

Directory JoinInterruptibly(Handle<Engine>& engine, DirectoryOptions options) {
  return Interruptibly<Directory>(engine, [&](Engine& open, std::stop_token stop) {
    options.stop_joining = std::move(stop);
    return Directory::Join(open, std::move(options));
  });
}

Shared<Directory> JoinDirectory(Handle<Engine>& engine, const SignalPtr& news,
                                const PortPtr& changes, const PortPtr& fence,
                                const EtcdOptions& etcd, const std::string& name,
                                const std::string& address, double lease, double timeout) {
  const auto on_change = [news, changes](const std::string& member,
                                         const std::optional<std::string>& at) {
    if (changes != nullptr) Post(changes, member, at.has_value(), at.value_or(""));
    news->Fire();
  };
  const auto on_fenced = [news, fence](const Status& why) {
    if (fence != nullptr) Post(fence, why);
    news->Fire();
  };
  const Ending ending = EndingOfDirectory(news, {changes, fence});
  try {
    Shared<Directory> directory = Share<Directory>(
        JoinInterruptibly(
            engine, {etcd, name, address, Seconds(lease), Seconds(timeout), on_change, on_fenced}),
        ending);
    std::erase_if(Directories(), std::mem_fn(&std::weak_ptr<Handle<Directory>>::expired));
    Directories().push_back(directory);
    return directory;
  } catch (const std::exception&) {
    ending.after();
    throw;
  }
}

template <typename Question>
auto Ask(Handle<Directory>& directory, const Question& question) {
  const WithoutGil released;
  return std::invoke(question, *directory.Use());
}

py::bytes FindMember(Handle<Directory>& self, const std::string& name) {
  return Ask(self, [&](const Directory& open) { return open.Resolve(name, {}).value(); });
}

py::list ListMembers(Handle<Directory>& self) {
  py::list members;
  for (const auto& [name, address] : Ask(self, &Directory::members)) {
    members.append(Pack(name, address)());
  }
  return members;
}

}  // namespace

void DefineDirectory(py::module_& module) {
  using Self = Handle<Directory>&;
  using Text = std::string;
  py::class_<EtcdOptions>(module, "EtcdOptions")
      .def(py::init<std::vector<Text>, Text, Text, Text, Text, Text, Text>());
  Class<Directory>(module, "Directory")
      .def("find", FindMember)
      .def("members", ListMembers)
      .def("epoch", [](Self self) { return Ask(self, &Directory::epoch); })
      .def("status", [](Self self) { return ToPython(Ask(self, &Directory::status)); });
  module.def("join_directory", JoinDirectory);
  module.def("close_directories", CloseDirectories);
}

}  // namespace fenceline::python
