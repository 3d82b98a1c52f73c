// Token access: a client gives out a line of text for a buffer, over any channel, and a server that
// has only that text reads or writes the buffer. On `dc` the text is cuObject's token.
// docs/token.md is the guide; <fenceline/engine.h> has the rules on threads.
#pragma once

#include <fenceline/callback.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>
#include <fenceline/transfer.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fenceline::internal {
class HostedGrant;
class TokenDriver;
}  // namespace fenceline::internal

namespace fenceline::token {

inline constexpr uint64_t kMaxBytes = 0xffffffff;
inline constexpr uint64_t kDefaultDcKey = 0xffeeddcc;
inline constexpr size_t kMaxRequests = 4096;  // Unfinished ones, of one agent. Then it says kBusy.

using transfer::Access;
using transfer::Op;

// What a token says.
struct Fields {
  uint64_t address = 0;
  uint32_t size = 0;
  // The part that requests reach: all of the buffer, unless the token ends in ":address:size".
  uint64_t window_offset = 0;
  uint64_t window_size = 0;

  // In cuObject's form.
  uint32_t rkey = 0;
  uint16_t lid = 0;
  uint32_t dct_number = 0;
  std::optional<std::array<uint8_t, 16>> gid = {};

  // In our own form, and otherwise empty: the control address that a server would dial.
  std::string peer = {};
  uint64_t incarnation = 0;
  uint64_t serial = 0;
};

// An error names the field that is wrong.
Result<Fields> Parse(std::string_view text);

// Zeroed, registered memory. Destroying it revokes its tokens, and waits until that is done.
class Buffer {
 public:
  std::span<std::byte> bytes() const { return memory_.bytes(); }
  const Memory& memory() const { return memory_; }

 private:
  friend class Agent;
  Memory memory_;
};

// While it is valid, servers may touch its bytes at any time. Issue one for each request.
// Destroying it revokes it, and returns once the bytes are safe to reuse.
class Token {
 public:
  // Printable ASCII with no spaces.
  const std::string& text() const { return text_; }

  // The same without waiting. `on_safe` runs exactly once, also if this object or its agent is
  // destroyed first, and from then on nothing touches the bytes through this token. If this fails,
  // `on_safe` is not called.
  Status Revoke(Callback<void()> on_safe);

 private:
  friend class Agent;
  std::string text_;
  transfer::Exposure exposure_;
  detail::Handle<internal::HostedGrant> handle_;
};

struct Request {
  // kRead copies from the client's buffer, as for a PUT. kWrite copies into it, as for a GET.
  Op op = Op::kWrite;
  std::string_view token;
  // Its bytes from `local` on are lent until the request is done.
  const Memory* memory = nullptr;
  uint64_t local = 0;
  uint64_t remote = 0;  // From the start of the token's window.
  uint64_t bytes = 0;   // With none, it succeeds without asking the client, and needs no memory.
  Duration timeout = std::chrono::seconds(10);
};

struct AgentOptions {
  // On `dc`. Client and server need the same, as the token does not carry it.
  uint64_t dc_key = kDefaultDcKey;
  // On other devices: the control address that goes into tokens. The default is where the engine
  // listens when the token is issued, and of several addresses the first that is not loopback.
  // Until it listens, tokens name a port on loopback, and so serve this machine alone.
  std::string address = {};
};

// Both sides of token access; an engine has at most one. Except on `dc`, a client's engine must be
// driven while its tokens are out, as by a Runner. Destroying it cancels every request and revokes
// every token. Their callbacks have run by then.
class Agent {
 public:
  static Result<Agent> Start(Engine& engine, AgentOptions options = {});

  Result<Buffer> Allocate(size_t bytes);
  // For all of `memory`, or for `bytes` of it from `offset` on, which may be none. Destroying the
  // Memory revokes the token.
  Result<Token> Issue(const Memory& memory, Access access, uint64_t offset = 0,
                      std::optional<uint64_t> bytes = {});

  // Starts a request. If that fails nothing moves, and neither callback is called. Otherwise
  // `on_done` runs exactly once, when the network has let go of the request's memory. A request
  // that fails first gets `on_failure`, by its deadline. A failed write may have landed in part,
  // and may go on landing until the client revokes its token.
  Status Submit(const Request& request, Callback<void(const Status&)> on_done,
                Callback<void(const Status&)> on_failure = {});
  // Blocks until the request is done, and drives the loop if no other thread does. It waits for
  // room in a full queue until its timeout.
  Status Run(const Request& request);

 private:
  friend struct internal::Access;
  transfer::Agent batches_;
  detail::Handle<internal::TokenDriver> handle_;
};

}  // namespace fenceline::token
