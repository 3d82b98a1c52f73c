// `fenceline bench`: the part that every transport shares. It checks the flags, finds or starts the
// peer, and reports.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tools/command.h"
#include "tools/tally.h"

namespace fenceline::tools {

// As typed.
struct BenchFlags {
  PeerFlags peer;
  std::string size = "64";
  std::string depth;
  std::string seconds = "2";
  std::string deadline = "5s";
  std::string cpus;
  std::string listen;
  std::string connect;
  std::optional<std::string> metrics;
  std::string op = "write";
  std::string batch = "1";
  std::string pool;
  std::string memory = "host";
  std::string lanes = "2";
  std::string rows;
  std::string mode = "coalesced";
  bool verify = false;
  bool json = false;
  bool as_child = false;  // Started by another bench, which reads our standard output.
};

enum class SendMode : uint8_t { kCoalesced, kCopied, kZeroCopy };

struct Load {
  size_t size = 0;
  size_t depth = 0;
  Duration length{};
  Duration deadline{};
  bool verify = false;
  // Calls only. With rows, each gets that many of `size` bytes from a table.
  uint32_t lanes = 0;
  size_t rows = 0;
  // Transfers only.
  transfer::Op op = transfer::Op::kWrite;
  size_t batch = 1;
  size_t pool = 0;
  bool on_gpu = false;
  // Messages only.
  SendMode mode = SendMode::kCoalesced;
};

// The driving side.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual Status WaitUntilReady(Duration timeout) = 0;
  // Keeps `depth` operations in flight for as long as the tally is running.
  virtual void Start() = 0;
  virtual void CancelAll() = 0;
  // Every operation is answered, and its memory released.
  virtual bool idle() const = 0;
};

struct Workload {
  std::string name;
  // Reads the flags that only it has, and checks the whole.
  std::function<void(const BenchFlags&, Load&)> parse = {};
  // The serving side, for as long as the result is held.
  std::function<std::shared_ptr<void>(Engine&)> serve;
  std::function<std::unique_ptr<Driver>(Engine&, const std::string& address, const Load&, Tally&)>
      drive;
};

Workload RpcWorkload();
Workload TransferWorkload();
Workload MessagesWorkload();

int RunBench(const Workload& workload, const BenchFlags& flags);

}  // namespace fenceline::tools
