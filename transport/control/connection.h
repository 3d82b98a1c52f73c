#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "transport/control/authenticator.h"
#include "transport/control/connector.h"
#include "transport/control/name_lookup.h"
#include "transport/core/control_plane.h"

namespace fenceline::internal {

// One connection of the control plane, from its name to its frames. Nothing in it blocks.
class ControlConnection {
 public:
  // Its sockets join `epoll` under `key`. The secret and the names must outlive it.
  struct Setting {
    const Secret& secret;
    RecentNames& names;
    int epoll = -1;
    uint64_t key = 0;
  };

  // Dials. `bell` is as for NameLookup.
  ControlConnection(const Setting& setting, std::string_view address,
                    std::shared_ptr<const Descriptor> bell, TimePoint now);
  ControlConnection(const Setting& setting, Descriptor accepted, std::string remote);

  // Does all that can be done now. Call it after an event for its key or the bell, and at
  // next_try().
  void Advance(TimePoint now);
  TimePoint next_try() const { return connector_ ? connector_->next_try() : kNever; }
  // Also after a failure, as they are the peer's last words. Valid until the next Advance().
  std::optional<std::string_view> NextFrame();
  void Send(std::string_view frame);
  // The first reason stands.
  void End(const Status& reason);

  bool dials() const { return dials_; }
  DialStep step() const { return step_; }
  const std::string& subject() const { return subject_; }
  // The peer has proved the secret.
  bool open() const { return open_; }
  const ControlPlane::Ends& ends() const { return ends_; }
  bool has_unsent_bytes() const { return !out_.empty(); }
  // It was accepted, and no byte has come.
  bool is_silent() const { return !authenticator_ && in_.empty(); }
  // It has turned out to be a link's. It then stays as it is, until TakeSocket() or End().
  const std::optional<std::string>& link_token() const { return link_token_; }
  Descriptor TakeSocket() { return std::move(socket_); }
  const std::optional<Status>& end() const { return end_; }

 private:
  void Connect(TimePoint now);
  void BeginHandshake(Descriptor socket);
  void Read();
  void Identify();
  void Authenticate();
  void Flush();
  void Watch(int operation);

  const Setting setting_;
  const bool dials_;
  ControlPlane::Ends ends_;
  DialStep step_ = DialStep::kAddresses;
  std::string subject_;
  std::optional<NameLookup> lookup_;
  bool name_was_known_ = false;
  std::optional<Connector> connector_;
  Descriptor socket_;
  std::optional<Authenticator> authenticator_;
  std::optional<std::string> link_token_;
  bool open_ = false;
  bool wants_output_ = false;
  std::string in_;
  size_t consumed_ = 0;  // Of that.
  std::string out_;
  std::optional<Status> end_;
};

}  // namespace fenceline::internal
