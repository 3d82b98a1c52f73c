#include "hw/dc/window_keys.h"

#include <cerrno>

#include "hw/verbs/path.h"

namespace fenceline::internal {
namespace {

// Each bind changes only the key's low byte. A window is laid aside before that comes round, and
// stays allocated so that the NIC does not give its number out again. A key can therefore recur
// only after some 8 million grants, and then reaches nothing but the same registration.
constexpr uint32_t kBindsPerWindow = 254;
constexpr size_t kMaxUsedUp = 65536;
// A bind takes microseconds, unless the NIC has hung.
constexpr Duration kBindTimeout = std::chrono::seconds(1);

uint32_t NumberOf(const ibv_mw& window) { return window.rkey >> 8; }

}  // namespace

class WindowKeys::WindowKey final : public Key {
 public:
  WindowKey(std::shared_ptr<WindowKeys> keys, Window window, uint64_t address)
      : keys_(std::move(keys)), window_(std::move(window)), address_(address) {}
  ~WindowKey() override { static_cast<void>(Withdraw()); }
  RemoteKey remote() const override { return {.address = address_, .key = window_.handle->rkey}; }
  bool Withdraw() override {
    // The loop destroys a key that was withdrawn, and must not wait for the mutex then.
    if (window_.handle == nullptr) return true;
    const std::scoped_lock lock(keys_->mutex_);
    return keys_->Withdraw(window_);
  }

 private:
  const std::shared_ptr<WindowKeys> keys_;
  Window window_;
  const uint64_t address_;
};

Status WindowKeys::OpenBinder() {
  ibv_context& context = *domain_->context;
  const Result<PortState> port = QueryPort(context, *settings_.port, settings_);
  if (!port.ok()) return port.status();
  completions_.reset(Ibv().create_cq(&context, 4, nullptr, nullptr, 0));
  ibv_qp_init_attr initial{};
  initial.send_cq = initial.recv_cq = completions_.get();
  initial.cap.max_send_wr = 2;
  initial.cap.max_send_sge = 1;
  initial.qp_type = IBV_QPT_RC;
  Owned<ibv_qp> pair(completions_ != nullptr ? Ibv().create_qp(domain_->domain.get(), &initial)
                                             : nullptr);
  if (pair == nullptr) return SystemFailure("cannot make the queue pair that binds windows", errno);
  ibv_qp_attr attributes{};
  attributes.path_mtu = port->attributes.active_mtu;
  attributes.dest_qp_num = pair->qp_num;
  attributes.ah_attr =
      PathTo(settings_, *port, port->chosen.gid, port->attributes.lid, port->chosen.gid);
  int error = StartPair(pair.get(), settings_, 0);
  if (error == 0) error = MakeReady(pair.get(), attributes);
  if (error != 0) return SystemFailure("cannot start the queue pair that binds windows", error);
  binder_ = std::move(pair);
  return {};
}

Status WindowKeys::Rebind(Window& window, const ibv_mw_bind_info& range) {
  if (Status status = binder_ == nullptr ? OpenBinder() : Status(); !status.ok()) return status;
  ibv_mw_bind request{.wr_id = 0, .send_flags = IBV_SEND_SIGNALED, .bind_info = range};
  ++window.binds;
  int error = ibv_bind_mw(binder_.get(), window.handle.get(), &request);
  ibv_wc entry{};
  const auto limit = std::chrono::steady_clock::now() + kBindTimeout;
  for (int count = 0; error == 0 && count == 0;) {
    const bool late = std::chrono::steady_clock::now() > limit;
    count = ibv_poll_cq(completions_.get(), 1, &entry);
    if (count == 0 && late) error = ETIMEDOUT;
    if (count < 0 || entry.status != IBV_WC_SUCCESS) error = EIO;
  }
  if (error == 0) return {};
  binder_ = nullptr;
  return SystemFailure("cannot bind a memory window", error);
}

Result<WindowKeys::Window> WindowKeys::Take() {
  while (free_.empty()) {
    Window made{.handle = Owned<ibv_mw>(ibv_alloc_mw(domain_->domain.get(), IBV_MW_TYPE_1))};
    if (made.handle == nullptr) return SystemFailure("cannot make a memory window", errno);
    if (freed_early_.erase(NumberOf(*made.handle)) == 0) return made;
    LayAside(std::move(made));
  }
  Window window = std::move(free_.back());
  free_.pop_back();
  return window;
}

Result<std::unique_ptr<Key>> WindowKeys::Bind(const ibv_mw_bind_info& range) {
  const std::scoped_lock lock(mutex_);
  Result<Window> window = Take();
  if (!window.ok()) return window.status();
  if (Status status = Rebind(*window, range); !status.ok()) {
    // It may be bound all the same, but nobody has its key.
    if (!Withdraw(*window)) LayAside(std::move(*window));
    return status;
  }
  return {std::make_unique<WindowKey>(shared_from_this(), std::move(*window), range.addr)};
}

void WindowKeys::LayAside(Window window) {
  used_up_.push_back(std::move(window));
  if (used_up_.size() > kMaxUsedUp) used_up_.pop_front();
}

bool WindowKeys::Withdraw(Window& window) {
  window.unbind_failed = window.unbind_failed || !Rebind(window, {}).ok();
  if (!window.unbind_failed) {
    window.binds < kBindsPerWindow ? free_.push_back(std::move(window))
                                   : LayAside(std::move(window));
    return true;
  }
  // Deallocating it withdraws it too.
  const uint32_t number = NumberOf(*window.handle);
  if (!Free(window.handle)) return false;
  freed_early_.insert(number);
  return true;
}

}  // namespace fenceline::internal
