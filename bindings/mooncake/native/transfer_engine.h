// The object that Python holds: a Node's life within the interpreter's, and the way into it.
// Every method needs the GIL.
#pragma once

#include <memory>
#include <string>

#include "bindings/mooncake/native/errors.h"
#include "bindings/mooncake/native/node.h"
#include "bindings/python/native/interpreter.h"

namespace fenceline::mooncake {

class TransferEngine {
 public:
  // For atexit. The interpreter is about to free memory that is still registered.
  static void CloseAll();

  TransferEngine() = default;
  TransferEngine(const TransferEngine&) = delete;
  TransferEngine& operator=(const TransferEngine&) = delete;
  ~TransferEngine();

  // One that has failed may be tried again.
  int Initialize(const std::string& local_hostname, const std::string& metadata_server,
                 const std::string& protocol, const std::string& device_name);

  // Calls `body` with the node and without the GIL, and lets its Error through.
  template <typename Body>
  auto Enter(const Body& body) {
    Node& node = OwnNode();
    const python::WithoutGil unlocked;
    return body(node);
  }

  // The same in Mooncake's way: 0, or else a negative number and a line in the log.
  template <typename Body>
  int ZeroOrNegative(const char* method, const Body& body) {
    try {
      Enter(body);
      return 0;
    } catch (const Error& error) {
      return Report(method, error);
    }
  }

  // For an address or an id, where 0 is the failure.
  template <typename Body>
  uint64_t ValueOrZero(const char* method, const Body& body) {
    uint64_t value = 0;
    ZeroOrNegative(method, [&](Node& node) { value = body(node); });
    return value;
  }

 private:
  // Returns Mooncake's number for it. On a thread that the interpreter's exit has overtaken, it
  // raises SystemExit instead, which ends that thread in silence.
  static int Report(const char* method, const Error& error);
  Node& OwnNode();

  std::shared_ptr<Node> node_;
  python::Origin origin_;
};

}  // namespace fenceline::mooncake
