#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>

#include "hw/fabric/port.h"
#include "hw/fabric/port_call.h"
#include "hw/fabric/queues.h"
#include "hw/socket_idle.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/wire.h"

namespace fenceline::internal {
namespace {

// Each costs every poll about 0.1 µs, busy or not. Further links go to a port that uses epoll.
constexpr size_t kMostPolledSockets = 6;
// 1.17 visits every connection in every call. From here on, asking the kernel first is cheaper.
constexpr size_t kFewestToSkip = 16;

class Connection;

class ConnectedPort final : public Port {
 public:
  ConnectedPort(Adapter& adapter, std::unique_ptr<Queues> queues)
      : adapter_(adapter), queues_(std::move(queues)) {}

  Status Open();

  std::shared_ptr<Endpoint> EndpointForNewLink(uint64_t peer) override;
  bool finished() const override { return ruined_ && connections_.empty(); }
  bool is_in_use() const override { return !connections_.empty(); }
  void ForgetRegion(RegionId region) override { domain().Take(region); }
  void Reap(TimePoint now, bool sweep, bool drain) override;
  Duration Arm(TimePoint now, Waits& descriptors) override;

 private:
  friend class Connection;

  Domain& domain() const { return queues_->domain(); }
  // For all that may give the provider something to do.
  PortCall Call() {
    at_rest_on_.clear();
    return PortCall(spares_);
  }
  Status Listen();
  bool ReadEvent();
  void OnRequest(Info request, std::string_view data);
  Connection* Find(const fid* endpoint) const;

  Adapter& adapter_;
  std::unique_ptr<Queues> queues_;
  Fid<fid_eq> events_;
  int events_descriptor_ = -1;
  Fid<fid_ep> receiver_;
  Fid<fid_pep> listener_;
  std::string listener_name_;
  Spares spares_;
  // Not empty: the provider has nothing to do until one of these is readable.
  Waits at_rest_on_;
  bool ruined_ = false;
  std::map<uint64_t, Connection*> connections_;  // By token.
  // For look-up only. An event may name an endpoint that is gone, so its pointer is never followed.
  std::map<const fid*, Connection*> by_endpoint_;
};

// The accepting end's address is the listener's name and a random token. The token comes back as
// connection data, and tells which link is being dialled; without it a request is rejected.
class Connection final : public Endpoint {
 public:
  explicit Connection(ConnectedPort& port) : port_(port) { port.connections_[token_] = this; }

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override {
    link_ = link;
    dials_ = options.dials;
    if (Status status = dials_ ? Status() : port_.Listen(); !status.ok()) return status;
    if (Status status = port_.spares_.Reserve(link, 1); !status.ok()) return status;
    return dials_ ? std::string() : Encode(token_, port_.listener_name_);
  }

  Status Connect(LinkId /*link*/, std::string_view remote_address) override {
    expects_request_ = !dials_;
    if (!dials_) return {};
    uint64_t token = 0;
    std::string_view name;
    const fi_info& ours = port_.domain().info();
    if (!Decode(remote_address, token, name) || name.empty() ||
        (ours.src_addrlen != 0 && name.size() != ours.src_addrlen)) {
      return {
          Code::kUnavailable,
          "the peer's data address is malformed, or of another family; reach it without a proxy"};
    }
    const Info info(LoadLibfabric()->dupinfo(&ours));
    FL_CHECK(info != nullptr);
    // fi_freeinfo frees it. The slack keeps a false family from making the provider read past the
    // end.
    std::free(
        std::exchange(info->dest_addr, std::calloc(1, name.size() + sizeof(sockaddr_storage))));
    FL_CHECK(info->dest_addr != nullptr);
    InOurScope(ours, name).copy(static_cast<char*>(info->dest_addr), name.size());
    info->dest_addrlen = name.size();
    const PortCall call = port_.Call();
    port_.spares_.Release(link_);
    int result = Create(*info);
    if (result == 0) result = fi_connect(endpoint_.get(), info->dest_addr, &token, sizeof token);
    return result == 0 ? Status() : FabricFailure("cannot connect to the peer's data port", result);
  }

  // Returns false if the request is still the listener's to reject.
  bool Accept(fi_info& request) {
    if (!std::exchange(expects_request_, false)) return false;
    port_.spares_.Release(link_);
    int result = Create(request);
    if (result == 0) result = fi_accept(endpoint_.get(), nullptr, 0);
    if (result != 0) port_.adapter_.LinkDown(link_, Classify(-result), -result);
    return endpoint_ != nullptr;
  }

  void Detach(LinkId /*link*/) override {}

  // Only soft providers have this model, so nothing here is slow.
  void Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
              KeyCallback done) override {
    done(port_.domain().Expose(port_.adapter_.memory(region).Part(bytes), rights));
  }

  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override {
    const PortCall call = port_.Call();
    return port_.queues_->Post(endpoint_.get(), FI_ADDR_UNSPEC, batch, ops, nullptr);
  }

  Duration IdleTime(LinkId /*link*/) override {
    const PortCall call(port_.spares_);
    return endpoint_ != nullptr ? IdleTimeOfSocket(PortCall::SocketOf(endpoint_->fid))
                                : Duration::max();
  }

  bool Close(TimePoint /*now*/) override {
    const PortCall call = port_.Call();
    port_.spares_.Release(link_);
    port_.connections_.erase(token_);
    if (endpoint_ != nullptr) port_.by_endpoint_.erase(&endpoint_->fid);
    return endpoint_.Close();
  }

  LinkId link() const { return link_; }

 private:
  int Create(fi_info& info) {
    info.ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    int result = fi_endpoint(port_.domain().get(), &info, Out(endpoint_), nullptr);
    if (result != 0) return result;
    port_.by_endpoint_[&endpoint_->fid] = this;
    result = fi_ep_bind(endpoint_.get(), &port_.events_->fid, 0);
    if (result == 0) result = fi_ep_bind(endpoint_.get(), &port_.receiver_->fid, 0);
    if (result == 0) {
      result =
          fi_ep_bind(endpoint_.get(), &port_.queues_->completion_queue(), FI_TRANSMIT | FI_RECV);
    }
    return result == 0 ? fi_enable(endpoint_.get()) : result;
  }

  ConnectedPort& port_;
  const uint64_t token_ = SystemRandom();
  LinkId link_;
  bool dials_ = false;
  bool expects_request_ = false;
  FencedFid<fid_ep> endpoint_;
};

Status ConnectedPort::Open() {
  const PortCall call = Call();
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_FD;
  int result = fi_eq_open(domain().fabric(), &attributes, Out(events_), nullptr);
  if (result == 0) result = fi_control(&events_->fid, FI_GETWAIT, &events_descriptor_);
  if (result != 0) return FabricFailure("cannot open an event queue", result);
  result = fi_srx_context(domain().get(), domain().info().rx_attr, Out(receiver_), nullptr);
  if (result != 0) return FabricFailure("cannot open a shared receive context", result);
  queues_->Refill(receiver_.get());
  return {};
}

Status ConnectedPort::Listen() {
  if (listener_ != nullptr) return {};
  // The provider would report an I/O error.
  if (Status status = CheckRoomForDescriptors(1, "cannot open a data port"); !status.ok())
    return status;
  const PortCall call = Call();
  Fid<fid_pep> listener;
  int result = fi_passive_ep(domain().fabric(), &domain().info(), Out(listener), nullptr);
  if (result == 0) result = fi_pep_bind(listener.get(), &events_->fid, 0);
  if (result == 0) result = fi_listen(listener.get());
  if (result != 0) return FabricFailure("cannot open a data port", result);
  const Result<std::string> name = NameOf(listener->fid);
  if (!name.ok()) return name.status();
  listener_name_ = *name;
  listener_ = std::move(listener);
  return {};
}

std::shared_ptr<Endpoint> ConnectedPort::EndpointForNewLink(uint64_t /*peer*/) {
  const bool full = queues_->polls_sockets() && connections_.size() >= kMostPolledSockets;
  return ruined_ || full ? nullptr : std::make_shared<Connection>(*this);
}

void ConnectedPort::Reap(TimePoint /*now*/, bool sweep, bool drain) {
  if (!drain && !at_rest_on_.empty() && poll(at_rest_on_.data(), at_rest_on_.size(), 0) == 0)
    return;
  const PortCall call = Call();
  if (queues_->wants_refill()) queues_->Refill(receiver_.get());
  while (sweep && ReadEvent()) {
  }
  if (queues_->Read(drain) || std::exchange(ruined_, true)) return;
  for (const auto& [token, connection] : connections_) {
    adapter_.Fail(*connection, WorkError::kOther);
  }
}

Duration ConnectedPort::Arm(TimePoint now, Waits& descriptors) {
  if (!at_rest_on_.empty()) {
    descriptors.insert(descriptors.end(), at_rest_on_.begin(), at_rest_on_.end());
    return Duration::max();
  }
  const PortCall call = Call();
  const size_t before = descriptors.size();
  const Duration sleep = queues_->Arm(now, descriptors, &events_->fid, events_descriptor_);
  if (std::exchange(spares_.is_stuck, false)) {
    descriptors.resize(before);
    return kPollingNap;
  }
  if (sleep == Duration::max() && connections_.size() >= kFewestToSkip) {
    at_rest_on_.assign(descriptors.begin() + before, descriptors.end());
  }
  return sleep;
}

Connection* ConnectedPort::Find(const fid* endpoint) const {
  const auto found = by_endpoint_.find(endpoint);
  return found == by_endpoint_.end() ? nullptr : found->second;
}

bool ConnectedPort::ReadEvent() {
  constexpr size_t kMaxConnectionData = 256;
  alignas(fi_eq_cm_entry) std::array<char, sizeof(fi_eq_cm_entry) + kMaxConnectionData> buffer{};
  uint32_t kind = 0;
  // 1.17 reports the end of a stream as errno, whatever that holds. An old EAGAIN would make it
  // wait on a dead socket for ever.
  errno = 0;
  const ssize_t size = fi_eq_read(events_.get(), &kind, buffer.data(), buffer.size(), 0);
  if (size == -FI_EAVAIL) {
    fi_eq_err_entry error{};
    if (fi_eq_readerr(events_.get(), &error, 0) <= 0) return false;
    if (const Connection* connection = Find(error.fid)) {
      adapter_.LinkDown(connection->link(), Classify(error.err), error.err);
    }
    return true;
  }
  if (size <= 0) return false;

  const auto& entry = *reinterpret_cast<const fi_eq_cm_entry*>(buffer.data());
  if (kind == FI_CONNREQ) {
    OnRequest(Info(entry.info), std::string_view(buffer.data(), size).substr(sizeof entry));
  } else if (const Connection* connection = Find(entry.fid)) {
    if (kind == FI_CONNECTED) adapter_.LinkUp(connection->link());
    if (kind == FI_SHUTDOWN) adapter_.LinkDown(connection->link(), WorkError::kUnreachable);
  }
  return true;
}

void ConnectedPort::OnRequest(Info request, std::string_view data) {
  // Some providers pad the data.
  const auto found = data.size() >= sizeof(uint64_t)
                         ? connections_.find(Load<uint64_t>(data.data()))
                         : connections_.end();
  if (found == connections_.end() || !found->second->Accept(*request)) {
    fi_reject(listener_.get(), request->handle, nullptr, 0);
  }
}

}  // namespace

Result<std::shared_ptr<Port>> OpenConnectedPort(Adapter& adapter, std::shared_ptr<Domain> domain,
                                                const FabricProfile& profile) {
  const OwnCall call;
  Result<std::unique_ptr<Queues>> queues = Queues::Open(adapter, std::move(domain), profile);
  if (!queues.ok()) return queues.status();
  auto port = std::make_shared<ConnectedPort>(adapter, std::move(*queues));
  if (Status status = port->Open(); !status.ok()) return status;
  return {port};
}

}  // namespace fenceline::internal
