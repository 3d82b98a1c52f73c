// Plain work of all five transports, whose every byte is checked. Between two healthy processes
// each errand must succeed, whatever happens beside it. Scenarios and the soak test both run them,
// so they use only the public interface. All calls belong to the thread that drives the engine.
#pragma once

#include <fenceline/fenceline.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace fenceline::internal {

struct Errand {
  enum class Kind : uint8_t { kCall, kBatch, kMessage, kStream, kToken };
  static constexpr auto kNames =
      std::to_array<std::string_view>({"call", "batch", "message", "stream", "token"});

  Kind kind = Kind::kCall;
  size_t bytes = 64;
  // A call lends its request and gathers its response, a batch reads, and a message is copied too.
  bool other_way = false;
  // The server takes its time over a call or a stream.
  bool slow = false;
  // It is cut short, by a deadline or by the server's taking its memory back, and may fail. It
  // shares its lanes with the others.
  bool doomed = false;
};

struct ErrandOptions {
  size_t most_bytes = 4096;
  size_t piece_bytes = 1024;  // Of slices, chunks and buffers.
  Duration timeout{};
  Duration slow_time{};
  Duration doomed_time{};
  // For bytes that are wrong, and for what ran twice.
  std::function<void(const std::string&)> on_violation;
};

// What both sides have.
class ErrandParty {
 public:
  ErrandParty(const ErrandParty&) = delete;
  ErrandParty& operator=(const ErrandParty&) = delete;

 protected:
  // A call's method is its number, and then one of these in the lowest bits.
  enum Method : uint8_t { kOtherWay = 1, kSlow = 2, kLend = 4, kIssue = 8, kDoomed = 16 };
  static constexpr uint32_t kMethodBits = 5;
  static constexpr const char* kCalls = "errand-calls";

  ErrandParty(Engine& engine, ErrandOptions options);
  ~ErrandParty() = default;

  // Each number has its own part of one pattern, which never changes, and so can always be lent.
  size_t OffsetOf(uint64_t number) const { return number % 61 * 8; }
  Bytes PatternOf(uint64_t number, size_t bytes) const {
    return std::span(pattern_).subspan(OffsetOf(number), bytes);
  }
  void Check(std::string_view what, uint64_t number, Bytes bytes, uint64_t offset = 0) const;
  Status Register();
  // Dropped if this object ends first.
  void After(Duration delay, Callback<void()> callback);
  messaging::Options MessagingOptions() const;

  Engine& engine_;
  const ErrandOptions options_;
  std::vector<std::byte> pattern_;
  Memory pattern_memory_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

class ErrandServer : private ErrandParty {
 public:
  ErrandServer(Engine& engine, ErrandOptions options);
  ~ErrandServer();

  // It may be called again.
  Status Serve(Errand::Kind kind);

 private:
  struct Loan {
    std::vector<std::byte> bytes;
    Memory memory;
    transfer::Exposure exposure;
    token::Token token;
    bool ending = false;
  };

  void OnCall(rpc::Request request);
  void Reply(rpc::Request& request);
  Result<std::string> Lend(uint32_t method, size_t bytes);
  void TakeBack(uint64_t number);
  void OnConnection(messaging::Request request);
  void OnStream(stream::Incoming incoming);

  std::set<Errand::Kind> served_;
  std::set<uint32_t> calls_seen_;
  transfer::Agent agent_;
  token::Agent tokens_;
  std::map<uint64_t, Loan> loans_;
  std::map<uint64_t, messaging::Connection> connections_;
  uint64_t last_connection_ = 0;
  rpc::Server server_;
  messaging::Listener listener_;
  stream::Receiver receiver_;
};

class ErrandClient : private ErrandParty {
 public:
  using Done = std::function<void(const Status&)>;

  // Errands are numbered from `first_number`, and no two clients of a server may share a number.
  // There are 2^27.
  ErrandClient(Engine& engine, std::string server, uint32_t first_number, ErrandOptions options);
  ~ErrandClient();

  // `done` runs exactly once, unless this object ends first.
  void Start(const Errand& errand, Done done);

 private:
  struct Run {
    Errand errand;
    uint32_t number = 0;
    Done done;
    Duration deadline{};
    std::vector<std::byte> bytes = {};
    Memory memory = {};
    transfer::Segment segment = {};
    stream::Writer writer = {};
    size_t sent = 0;
  };

  Status Prepare(Errand::Kind kind);
  void Finish(uint32_t number, const Status& status);
  Status Call(Run& run, uint32_t method, Bytes request, Callback<void(Run&, Bytes)> then);
  Status Move(Run& run, std::string_view name);
  Status Send(Run& run);
  Status Write(Run& run);
  // Takes that step, and again after a moment if it says kBusy.
  void Try(uint32_t number, Status (ErrandClient::*step)(Run&));

  const std::string server_;
  uint32_t next_number_;
  uint64_t messages_ = 0;
  std::map<uint32_t, Run> runs_;
  std::optional<rpc::Client> client_;
  std::optional<transfer::Agent> agent_;
  std::optional<token::Agent> tokens_;
  std::optional<messaging::Connection> connection_;
  std::optional<stream::Source> source_;
};

}  // namespace fenceline::internal
