// The calls of a sender or a fetcher. Failures are thrown.
#pragma once

#include <fenceline/rpc.h>

#include <atomic>

#include "checkpoint/protocol.h"
#include "checkpoint/task.h"
#include "transport/base/random.h"

namespace fenceline::internal::checkpoint {

// The receiver is a new one, or has given up on us. Greet it again.
class StartOver : public Error {
 public:
  StartOver() : Error({Code::kStale, "the receiver has restarted"}) {}
};

class Caller {
 public:
  // A call that is under way.
  struct Asked {
    Call call{};
    std::string request;
    TimePoint deadline;
    rpc::Future future = {};
  };
  // The body of a response.
  struct Reply {
    std::string_view text() const { return answer.text().substr(sizeof(Verdict)); }
    rpc::Answer answer;
  };

  static constexpr size_t kReadsInFlight = 8;

  Caller(Task& task, Engine& engine, std::string_view address, Hello hello);
  ~Caller() { keeping_alive_.request_stop(); }

  uint64_t name() const { return name_; }
  uint64_t serial() const { return serial_; }

  // Starts afresh, under a new name. From now on the receiver hears that we are alive, and a sender
  // is stopped if its checkpoint has failed there.
  void Greet();
  // Later greetings name that checkpoint.
  void KeepTo(const std::string& checkpoint) { hello_.name = checkpoint; }
  // Each asks again until the receiver has done it.
  std::string Ask(Call call, std::string_view body = {});
  // Only calls with no effect may be under way together.
  Asked Start(Call call, std::string_view body);
  Reply Finish(Asked asked);
  // Says that we have ended, if the receiver is there.
  void Leave(Leaving how = Leaving::kMayResume);
  // The same, but it fails all ranks. With `greets_first`, also if we have not met it yet.
  void Abort(std::string_view reason, bool greets_first);

 private:
  std::string Request(Call call, std::string_view body);
  void Submit(Asked& asked);
  std::string Greeting();
  // One try, also when the task is stopped. Returns whether it was done.
  bool Tell(Call call, std::string_view body, TimePoint deadline);
  void KeepAlive();

  Task& task_;
  Hello hello_;
  std::atomic<uint64_t> name_ = SystemRandom();
  rpc::Client client_;
  uint64_t serial_ = 0;
  bool is_answered_ = false;  // It knows us, and our last call has not timed out.
  bool has_greeted_ = false;
  std::stop_source keeping_alive_;
  Workers heart_{1, "fenceline-ckpt"};
};

}  // namespace fenceline::internal::checkpoint
