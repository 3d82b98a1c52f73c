// Token access over public lanes, which need no control plane. Tokens and requests of no bytes come
// here on every device.
//
// Each request has a lane to itself, so one that fails or times out takes no other with it. A lane
// whose request has succeeded is kept for the next one to that client.
#pragma once

#include <fenceline/token.h>

#include <optional>
#include <string>

#include "transport/core/core.h"
#include "transport/core/operation.h"

namespace fenceline::internal {

class RequestSession;
class TokenAgent;

// The client's lane, which all of its tokens share. Once it has ended they reach nothing.
class TokenTarget final : public Session {
 public:
  using Session::Session;

  std::string address;  // Once it is ready.
  Status failure;

 private:
  Status Open(std::string_view /*peer_terms*/) override { return {}; }
  void OnReady() override { address = lane().link_address(); }
  void OnBroken(const Status& reason) override { failure = reason; }
};

// What one token lends. Revoking it is the lease's fence.
class TokenGrant : public Counted, public Output, public Lease, public ListNode<TokenGrant> {
 public:
  explicit TokenGrant(TokenAgent& agent);

  Status Issue(Region& memory, std::span<std::byte> bytes, Rights rights);
  bool issuing() const;
  // Then: what the device says of it.
  Status Describe(token::Fields& fields) const;
  // It is emitted once it is returned.
  Status Revoke();

 private:
  bool ends_by_itself() const override { return false; }
  void OnReturned() override;
  std::string_view purpose() const override { return "token"; }

  const Shared<TokenAgent> agent_;
  Shared<TokenTarget> target_;
  std::optional<Result<RemoteKey>> key_;
  bool was_revoked_ = false;
};

struct TokenReport {
  Status status;
};

class TokenRequest : public Operation<TokenReport>, public ListNode<TokenRequest> {
 public:
  explicit TokenRequest(TokenAgent& agent);

 private:
  friend class RequestSession;
  friend class TokenAgent;

  void OnWanted() override { Abandon({Code::kCancelled, "its memory or its agent was destroyed"}); }
  void OnDeadline() override { Abandon({Code::kTimeout, "the request's deadline has passed"}); }
  void Abandon(const Status& reason);
  void End(const Status& status);
  std::string_view purpose() const override { return "token request"; }

  TokenAgent& agent_;
  RequestSession* session_ = nullptr;
  TimePoint started_;
  LaneOp op_;
  Segment segment_;
};

// The server's lane to one client.
class RequestSession final : public Session, public ListNode<RequestSession> {
 public:
  RequestSession(TokenAgent& agent, std::string target);

  const std::string& target() const { return target_; }
  void Post(TokenRequest& request);

 private:
  friend class TokenRequest;

  Status Open(std::string_view /*peer_terms*/) override { return {}; }
  void OnCompleted(LaneOp& op) override;
  void OnRetiring() override;
  void OnBroken(const Status& reason) override;

  const Shared<TokenAgent> agent_;
  const std::string target_;
  TokenRequest* request_ = nullptr;
  bool retiring_ = false;
};

class TokenAgent : public Machine {
 public:
  // Its outputs.
  enum : uint8_t { kRequest, kRevoked };

  TokenAgent(Core& core, Consumer* consumer, token::AgentOptions options)
      : Machine(core, consumer), options_(std::move(options)) {}

  const token::AgentOptions& options() const { return options_; }
  bool has_room() const { return requests_.size() < token::kMaxRequests; }
  static Status Busy();
  // Its bounds have been checked.
  Status Start(TokenRequest& started, const token::Request& request, const token::Fields& fields,
               TimePoint deadline);

 private:
  friend class RequestSession;
  friend class TokenGrant;
  friend class TokenRequest;

  void OnShutdown() override;
  void ShowUnfinished(Oldest& oldest) const override;
  Result<RequestSession*> SessionTo(const token::Fields& fields);
  void Keep(RequestSession& session);

  const token::AgentOptions options_;
  Shared<TokenTarget> target_;
  List<TokenGrant> grants_;
  List<TokenRequest> requests_;  // Until they are answered.
  List<RequestSession> idle_;    // Newest first.
};

}  // namespace fenceline::internal
