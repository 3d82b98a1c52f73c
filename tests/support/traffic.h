// One transport at work between two engines, with every public object that it has, for the tests
// that treat all transports alike. It notes each promise about callbacks and memory that is broken.
#pragma once

#include <fenceline/engine.h>

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace fenceline::test {

inline constexpr auto kTransports =
    std::to_array<const char*>({"rpc", "transfer", "messaging", "pubsub", "stream", "token"});

struct TrafficOptions {
  size_t bytes = 40'000;  // Of a piece of work.
  Duration timeout = std::chrono::seconds(60);
  // If not, the bytes are not checked: they are only as safe as the peer is honest.
  bool peers_are_honest = true;
  // Runs inside each callback that comes from a loop.
  std::function<void()> in_callback = {};
};

// The near engine starts the work. Any thread may call any method, unless it says otherwise.
class Traffic {
 public:
  // Neither engine may listen yet. Both must outlive it, and be emptied by it.
  static std::unique_ptr<Traffic> Start(std::string_view transport, Engine& near, Engine& far,
                                        const TrafficOptions& options = {});
  virtual ~Traffic() = default;

  // Its objects are all there, and all work that was accepted has succeeded.
  bool idle() const { return awaited_ == 0 && succeeded_ == accepted_; }
  size_t succeeded() const { return succeeded_; }
  size_t callbacks() const { return callbacks_; }

  // Starts work in each way that does not block, as far as there is room and its objects exist.
  virtual void Submit() = 0;
  // The transport's other calls, which may block. No part may end meanwhile.
  virtual Status Exercise() = 0;
  // Makes every call that there is, in a forked child. Each must fail with kClosed.
  virtual void CallInherited() = 0;

  // A part is an object, an engine, or a way to end one without destroying it.
  size_t parts() const { return parts_.size(); }
  const std::string& name(size_t part) const { return parts_[part].name; }
  // Once for each. It then checks that the part's callbacks have run, and reuses its memory.
  void End(size_t part);
  // Ends the parts that are left, and returns the broken promises. Call it alone, and last.
  std::vector<std::string> Finish();
  // The same for a forked child, which is owed nothing.
  std::vector<std::string> FinishInherited();

 protected:
  struct Side;

  struct Part {
    std::string name;
    Side* side = nullptr;
    bool frees_memory = false;
    std::function<void()> end = {};
    std::vector<std::shared_ptr<void>> objects = {};
    bool ending = false;
    std::thread::id ended_by = {};
  };

  struct Side {
    Engine& engine;
    char poison;
    std::string address = {};
    // The near side writes the first half, and reads the second.
    std::string bytes = {};
    bool reclaimed = false;
    Part* engine_part = nullptr;
    Part* memory_part = nullptr;
    const Memory* memory = nullptr;
  };

  // By when a callback must have run.
  enum class Due : uint8_t { kWithPartOrEngine, kWithPart, kInTheEnd };
  enum class Frees : bool { kNothing, kMemory };

  Traffic(Engine& near, Engine& far, TrafficOptions options);

  Part& AddPart(std::string name, Side& side, Frees frees = Frees::kNothing);
  template <typename T>
  T* Keep(Part& part, T object) {
    const auto kept = std::make_shared<T>(std::move(object));
    Hold(part, kept);
    return kept.get();
  }
  // None of them begins to end while the result is held. It is false if one has already.
  std::shared_lock<std::shared_mutex> Use(std::initializer_list<const Part*> parts);

  // A callback that must run exactly once if its call succeeds, and otherwise never.
  size_t Promise(Part& part, const char* name, Due due = Due::kWithPartOrEngine);
  bool Made(size_t promise, const Status& call);
  void Kept(size_t promise);
  // Any other callback.
  void Heard(const Part& part, const char* name);

  void Accepted(const Status& call) { accepted_ += call.ok() ? 1 : 0; }
  void Answered(const Status& answer) { succeeded_ += answer.ok() ? 1 : 0; }
  void CheckBytes(std::string_view bytes);
  void Reclaim(Side& side);
  void ExpectClosed(const char* call, const Status& status);
  void Violate(std::string what);
  std::string_view payload() const { return std::string_view(near_.bytes).substr(0, size_); }

  const TrafficOptions options_;
  const size_t size_;
  Side near_;
  Side far_;
  std::atomic<int> awaited_ = 0;  // Objects that callbacks have yet to bring.

 private:
  struct Owed {
    Part* part = nullptr;
    const char* name = nullptr;
    Due due{};
    bool made = false;
    int calls = 0;
  };

  void Hold(Part& part, std::shared_ptr<void> object);
  void Destroy(Part& part);
  void CheckNotEnded(const Part& part, const char* name, Due due, bool by_other_threads);
  void RunCallback(const Part& part, const char* name, Due due);

  std::shared_mutex using_;
  std::recursive_mutex mutex_;  // For the books. Nothing of the product is called under it.
  std::deque<Part> parts_;
  std::deque<Owed> promises_;
  std::vector<std::string> violations_;
  std::atomic<size_t> accepted_ = 0;
  std::atomic<size_t> succeeded_ = 0;
  std::atomic<size_t> callbacks_ = 0;
};

}  // namespace fenceline::test
