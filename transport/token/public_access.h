// Token access over public links, which need no control plane. Tokens and requests of no bytes
// come here on every device. All of it is guarded by the loop's lock.
//
// Each request has a link to itself, so one that fails or times out takes no other with it. A link
// whose request has succeeded is kept for the next one to that client.
#pragma once

#include <fenceline/token.h>

#include <list>
#include <map>
#include <memory>

#include "transport/runtime/loop.h"
#include "transport/core/registration.h"
#include "transport/public_target.h"

namespace fenceline::internal {

class PublicAccess;

class PublicGrant final : public Task,
                          public Loan,
                          public std::enable_shared_from_this<PublicGrant> {
 public:
  explicit PublicGrant(std::shared_ptr<PublicAccess> access);

  PublicAccess& access() const { return *access_; }
  bool safe() const { return memory_ == nullptr; }
  void Recall() override;
  bool ends_by_itself() const override { return false; }
  // Takes `on_safe` only if it succeeds.
  Status Revoke(Callback<void()>& on_safe);

 private:
  friend class PublicAccess;
  void OnSafe();
  void Run(Loop& loop) override;

  const std::shared_ptr<PublicAccess> access_;
  Registration* memory_ = nullptr;
  GrantId id_;
  bool recalled_ = false;
  bool revoked_by_user_ = false;
  Callback<void()> on_safe_;
  std::shared_ptr<PublicGrant> self_;  // While its task is queued.
};

class PublicRequest final : public Task,
                            public Loan,
                            public std::enable_shared_from_this<PublicRequest> {
 public:
  explicit PublicRequest(PublicAccess& access);

  void Recall() override { Fail({Code::kCancelled, "its memory or its agent was destroyed"}); }
  bool done() const { return done_; }
  const Status& status() const { return status_; }

  // Set them before the lock is released.
  Callback<void(const Status&)> on_done;
  Callback<void(const Status&)> on_failure;

 private:
  friend class PublicAccess;
  void OnEvent(const DeviceEvent& event);
  void Advance();
  void Fail(Status status);
  void Finish();
  void Report();
  void Run(Loop& loop) override;

  PublicAccess& access_;
  Registration* memory_ = nullptr;
  Opcode opcode_ = Opcode::kWrite;
  Segment unposted_;
  RemoteKey remote_;
  std::string target_;
  LinkId link_;
  size_t in_flight_ = 0;
  bool has_posted_ = false;
  Status status_;
  bool done_ = false;
  Timer deadline_;
  Timer retry_;
  std::shared_ptr<PublicRequest> self_;  // While its task is queued.
};

class PublicAccess final : public Tenant,
                           public PublicUser,
                           public std::enable_shared_from_this<PublicAccess> {
 public:
  PublicAccess(std::shared_ptr<Loop> loop, token::AgentOptions options);
  void Shutdown() override;
  // Shuts down, and waits for all memory and callbacks.
  void End();

  const std::shared_ptr<Loop>& loop() const { return loop_; }
  Core& core() const { return loop_->core(); }
  const token::AgentOptions& options() const { return options_; }
  bool closed() const { return closed_ || loop_->inherited(); }

  // Fills in what the device says of it.
  Result<std::shared_ptr<PublicGrant>> Grant(Registration& memory, std::span<std::byte> bytes,
                                             Rights rights, token::Fields& fields);
  // Its bounds have been checked.
  Result<std::shared_ptr<PublicRequest>> Start(const token::Request& request,
                                               const token::Fields& fields);

 private:
  friend class PublicGrant;
  friend class PublicRequest;

  void OnEvent(const DeviceEvent& event) override;
  void Dial(PublicRequest& request);
  void KeepLink(const std::string& target, LinkId link);
  void CloseLink(LinkId link, Quiet quiet);

  const std::shared_ptr<Loop> loop_;
  const token::AgentOptions options_;
  bool closed_ = false;
  TaskGroup tasks_;
  size_t open_links_ = 0;

  // The client's link, which all of its tokens share.
  LinkId door_;
  PublicTarget door_address_;
  std::map<GrantId, std::shared_ptr<PublicGrant>> grants_;

  std::map<LinkId, std::shared_ptr<PublicRequest>> requests_;
  std::list<std::pair<std::string, LinkId>> idle_links_;  // Newest first.
};

Status TokenAgentClosed();

}  // namespace fenceline::internal
