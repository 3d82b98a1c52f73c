#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace fenceline::checkpoint {

struct Progress {
  std::atomic<uint64_t> files = 0;
  std::atomic<uint64_t> bytes = 0;
  std::atomic<uint64_t> bytes_sent = 0;  // The rest was at the receiver already.
};

// The caller's view of one checkpoint under way. It is used from several threads.
class Monitor {
 public:
  // Once this is true, Send() or Receive() soon throws, and what has arrived can be resumed.
  virtual bool interrupted() const = 0;
  virtual void Warn(std::string_view warning) = 0;
  // Called again and again while the checkpoint moves. A total of zero is unknown.
  virtual void Show(const Progress& progress, uint64_t total_bytes) = 0;

 protected:
  ~Monitor() = default;
};

}  // namespace fenceline::checkpoint
