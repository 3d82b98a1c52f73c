#include "bindings/mooncake/native/transfer_engine.h"

#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "bindings/mooncake/native/devices.h"

namespace fenceline::mooncake {
namespace {

// The GIL guards it. It is never destroyed, as daemon threads outlive the statics.
struct Everyone {
  static Everyone& Get() {
    static auto* const everyone = new Everyone();
    return *everyone;
  }

  std::vector<TransferEngine*> engines;
  std::vector<std::shared_ptr<Node>> inherited;
  std::optional<std::thread::id> exiting_thread;
};

}  // namespace

void TransferEngine::CloseAll() {
  Everyone::Get().exiting_thread = std::this_thread::get_id();
  std::vector<std::shared_ptr<Node>> nodes;
  for (const TransferEngine* engine : Everyone::Get().engines) {
    if (!engine->origin_.inherited()) nodes.push_back(engine->node_);
  }
  const python::WithoutGil unlocked;
  for (const std::shared_ptr<Node>& node : nodes) node->Close();
  nodes.clear();
}

TransferEngine::~TransferEngine() {
  if (!node_) return;
  std::erase(Everyone::Get().engines, this);
  if (origin_.inherited()) {
    // A thread that the child lacks may have been changing any part of it.
    Everyone::Get().inherited.push_back(std::move(node_));
    return;
  }
  const python::WithoutGil unlocked;
  node_.reset();
}

int TransferEngine::Initialize(const std::string& local_hostname,
                               const std::string& metadata_server, const std::string& protocol,
                               const std::string& device_name) {
  const auto check_may_start = [&] {
    if (node_) Refuse("this engine is initialized already; make another TransferEngine");
    if (Everyone::Get().exiting_thread) Refuse("the interpreter is exiting; initialize earlier");
  };
  try {
    check_may_start();
    if (metadata_server != "P2PHANDSHAKE") {
      Refuse("metadata_server is '" + metadata_server +
             "', and peers here are found only by their addresses; give 'P2PHANDSHAKE'");
    }
    const Settings settings = Settings::FromEnvironment();
    std::shared_ptr<Node> node;
    {
      const python::WithoutGil unlocked;
      node = std::make_shared<Node>(OpenEngine(protocol, device_name, settings), local_hostname,
                                    settings);
    }
    // Other threads have run meanwhile.
    check_may_start();
    node_ = std::move(node);
    origin_ = {};
    Everyone::Get().engines.push_back(this);
    return 0;
  } catch (const Error& error) {
    return Report("initialize", error);
  }
}

Node& TransferEngine::OwnNode() {
  if (!node_) Refuse("this engine is not initialized; call initialize, and check that it gives 0");
  origin_.CheckNotInherited();
  return *node_;
}

int TransferEngine::Report(const char* method, const Error& error) {
  const std::optional<std::thread::id>& exiting = Everyone::Get().exiting_thread;
  if (exiting && *exiting != std::this_thread::get_id()) {
    PyErr_SetNone(PyExc_SystemExit);
    throw pybind11::error_already_set();
  }
  const python::WithoutGil unlocked;
  Log("error", std::string(method) + ": " + error.what());
  const auto* numbered = dynamic_cast<const NumberedError*>(&error);
  return numbered != nullptr ? numbered->number() : -1;
}

}  // namespace fenceline::mooncake
