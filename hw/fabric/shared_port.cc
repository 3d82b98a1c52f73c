#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>
#include <string>

#include "hw/fabric/port.h"
#include "hw/fabric/port_call.h"
#include "hw/fabric/queues.h"
#include "hw/memlock.h"

namespace fenceline::internal {
namespace {

// Where addresses cannot be removed, each one of a peer that has left holds resources, such as that
// peer's shared memory. When they are this part of all that it takes, the endpoint is replaced.
constexpr size_t kUnusedShare = 4;

// The provider's objects, in an order that closes correctly.
struct Objects {
  std::unique_ptr<Queues> queues;
  Fid<fid_eq> errors;  // Those of no operation. With nowhere to put one, EFA aborts.
  Fid<fid_av> addresses;
  FencedFid<fid_ep> endpoint;
};

// Returns whether the NIC itself does all reads and writes. Those that the provider emulates
// outlive their key, and have many packets.
//
// Retries for a receiver that is not ready stay endless, as a busy peer must not fail work.
bool SetEfaOptions(fid_ep& endpoint) {
  // The headers that we build with may be older.
  constexpr int kCudaApiPermitted = 10;
  constexpr int kSharedMemoryPermitted = 11;
  constexpr int kOfEfa = -(0xefa << 16);
  constexpr int kEmulatedRead = kOfEfa + 1;
  constexpr int kEmulatedWrite = kOfEfa + 2;
  constexpr int kUnsolicitedWrites = kOfEfa + 8;
  const auto turn_off = [&](int option) {
    const bool value = false;
    return fi_setopt(&endpoint.fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
  };
  const auto is_off = [&](int option) {
    bool value = true;
    size_t size = sizeof value;
    return fi_getopt(&endpoint.fid, FI_OPT_ENDPOINT, option, &value, &size) == 0 && !value;
  };
  // Its shortcut to peers on this machine is provider shm, with none of our gate's protection.
  turn_off(kSharedMemoryPermitted);
  // A write with immediate data would take no receive, so nothing would bound its completions.
  // FI_RX_CQ_DATA does the same for efa-direct.
  turn_off(kUnsolicitedWrites);
  // It would set an attribute at a GPU region's first transfer, which cuMemCreate's memory refuses.
  turn_off(kCudaApiPermitted);
  // A read in parts fails with its first, while others may still land.
  const bool splits_reads = secure_getenv("FI_EFA_INTER_READ_SEGMENT_SIZE") != nullptr;
  return !splits_reads && is_off(kEmulatedRead) && is_off(kEmulatedWrite);
}

class SharedPort final : public Port, public Endpoint {
 public:
  SharedPort(Adapter& adapter, const FabricProfile& profile)
      : adapter_(adapter), profile_(profile) {}

  Status Open(std::shared_ptr<Domain> domain) {
    uses_sockets_ = HasIpAddresses(domain->info());
    const PortCall call = Call();
    Result<std::unique_ptr<Queues>> queues = Queues::Open(adapter_, std::move(domain), profile_);
    if (!queues.ok()) return queues.status();
    objects_ = std::make_shared<Objects>();
    objects_->queues = std::move(*queues);
    if (profile_.make_gate) {
      Result<std::unique_ptr<Gate>> gate = profile_.make_gate(FI_MAJOR(LoadLibfabric()->version));
      if (!gate.ok()) return gate.status();
      gate_ = std::move(*gate);
    }
    if (const int result = CreateEndpoint(); result != 0) {
      const Status failure = FabricFailure("cannot open an endpoint", result);
      return {failure.code(), failure.message() + RemedyFor(result), failure.vendor_code()};
    }
    if (Status status = gate_ != nullptr ? gate_->Publish(objects_) : Status(); !status.ok()) {
      return status;
    }
    this->queues().Refill(endpoint());
    const Result<std::string> name = gate_ != nullptr ? gate_->name() : NameOf(endpoint()->fid);
    if (name.ok()) name_ = *name;
    return name.status();
  }

  std::shared_ptr<Endpoint> EndpointForNewLink(uint64_t peer) override {
    const size_t limit = profile_.lifetime_addresses;
    const bool full = limit != 0 && peers_.size() + unconnected_links_ >= limit;
    return retired() || full || barred_.contains(peer) ? nullptr : shared_from_this();
  }

  // Keys share the domain, and a soft provider's is for one thread at a time.
  bool finished() const override {
    return is_destroyed() && !is_closing_ &&
           (remains_ == nullptr || remains_->queues->domain().weak_from_this().use_count() == 1);
  }

  bool is_in_use() const override { return !retired(); }

  std::shared_ptr<void> TakeRemains() override {
    if (remains_ == nullptr) return nullptr;
    return std::make_shared<std::pair<std::shared_ptr<Objects>, std::unique_ptr<Gate>>>(
        std::move(remains_), std::move(shut_gate_));
  }

  void ForgetRegion(RegionId region) override {
    if (!is_destroyed()) queues().domain().Take(region);
  }

  void Reap(TimePoint now, bool sweep, bool drain) override {
    if (is_destroyed() || failed_) return;
    const PortCall call = Call();
    const bool refill = queues().wants_refill();
    const Gate::Entry entry = gate_ != nullptr ? gate_->Enter(now, refill) : Gate::Entry::kEntered;
    if (entry == Gate::Entry::kEntered) {
      if (refill) queues().Refill(endpoint());
      // Behind a gate nothing may stay in the queue, for the next look comes only with news.
      size_t looks = gate_ != nullptr ? gate_->looks_needed() : 0;
      failed_ = !queues().Read(drain);
      for (; looks > 0 && !failed_; --looks) failed_ = !queues().Read(true);
      if (gate_ != nullptr) gate_->Leave(queues().has_receives_posted());
    }
    for (Padded<fi_eq_err_entry> error; sweep && objects_->errors != nullptr &&
                                        fi_eq_readerr(objects_->errors.get(), &error, 0) > 0;
         error = {}) {
      // A fenced peer's late write with immediate data may fail the receive that it has taken.
      const bool is_of_a_key =
          error.prov_errno == kEfaBadLocalKey || error.prov_errno == kEfaBadRemoteKey;
      if (!is_of_a_key) adapter_.RetireEndpoint(*this);
    }
    if (queues().has_lost_messages()) GiveUpAddresses(queues().TakeLostMessages());
    if (sweep && queues().is_worn_out()) adapter_.RetireEndpoint(*this);
    if (sockets_.TakeNews()) spares_.ReleaseIf([this](LinkId link) { return HasSocket(link); });
    failed_ = failed_ || entry == Gate::Entry::kNever;
    if (failed_) adapter_.Fail(*this, WorkError::kUnreachable);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    if (is_destroyed() || failed_) return Duration::max();
    if (gate_ != nullptr)
      return queues().wants_refill() ? Duration::zero() : gate_->Arm(descriptors);
    const PortCall call = Call();
    const size_t before = descriptors.size();
    const Duration sleep = queues().Arm(now, descriptors);
    if (!std::exchange(spares_.is_stuck, false)) return sleep;
    descriptors.resize(before);
    return kPollingNap;
  }

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override {
    const size_t descriptors = gate_ != nullptr ? Gate::kDescriptorsPerPeer : uses_sockets_ ? 1 : 0;
    // A further link to a peer needs none, unless that has replaced its endpoint.
    const auto is_same_peer = [&](const auto& entry) { return entry.second == options.peer; };
    if (Status status = spares_.Reserve(link, descriptors);
        !status.ok() && std::ranges::none_of(owners_, is_same_peer)) {
      return status;
    }
    owners_[link] = options.peer;
    if (links_.size() <= link.index) links_.resize(link.index + 1);
    links_[link.index] = nullptr;
    ++unconnected_links_;
    return profile_.nic ? name_ + static_cast<char>(fences_by_key_) : name_;
  }

  // Links to the same endpoint share one entry, because inserting an address twice is undefined.
  //
  // On EFA an insertion or removal is a command to the firmware. It stays on the loop, because the
  // provider runs it under the lock that posting and polling take.
  Status Connect(LinkId link, std::string_view remote_address) override {
    const PortCall call = Call();
    if (!uses_sockets_) spares_.Release(link);
    const bool has_flag = profile_.nic && !remote_address.empty();
    const bool fences_by_key = has_flag && remote_address.back() == 1;
    remote_address.remove_suffix(has_flag ? 1 : 0);
    const auto [entry, is_new] =
        peers_.try_emplace(InOurScope(queues().domain().info(), remote_address));
    Peer& peer = entry->second;
    peer.name = &entry->first;
    peer.fences_by_key = fences_by_key;
    if (peer.has_lost_message) {
      barred_.insert(owners_.at(link));
      return {Code::kUnavailable, "a message to the peer was lost, so it needs another endpoint"};
    }
    if (Status status = peer.links == 0 ? Reach(peer) : Status(); !status.ok()) {
      if (peer.address == FI_ADDR_NOTAVAIL) peers_.erase(entry);
      return status;
    }
    if (peer.links++ == 0) ++peers_in_use_;
    --unconnected_links_;
    links_[link.index] = &peer;
    if (uses_sockets_ && HasSocket(link)) spares_.Release(link);
    adapter_.LinkUp(link);
    return {};
  }

  bool FencesByKey(LinkId link) const override {
    return fences_by_key_ && links_[link.index]->fences_by_key;
  }

  void Detach(LinkId link) override {
    if (is_destroyed()) return;
    const PortCall call = Call();
    spares_.Release(link);
    owners_.erase(link);
    Peer* peer = std::exchange(links_[link.index], nullptr);
    if (peer == nullptr) --unconnected_links_;
    // Reads and writes wait for the peer's handshake, which is sent only once.
    if (peer != nullptr && peer->refuses_one_sided && profile_.nic &&
        profile_.nic->numbers_messages) {
      peer->has_lost_message = true;
    }
    if (peer == nullptr || --peer->links > 0) return;
    --peers_in_use_;
    if (peer->gate != nullptr) gate_->Remove(*std::exchange(peer->gate, nullptr));
    if (profile_.lifetime_addresses == 0) {
      fi_av_remove(objects_->addresses.get(), &peer->address, 1, 0);
      peers_.erase(peers_.find(*peer->name));
    } else if (peers_.size() - peers_in_use_ > profile_.lifetime_addresses / kUnusedShare) {
      adapter_.RetireEndpoint(*this);
    }
  }

  void Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
              KeyCallback done) override {
    adapter_.RunAside(
        PinningJob(bytes.size()),
        [domain = queues().domain().shared_from_this(), rights,
         memory = adapter_.memory(region).Part(bytes)] { return domain->Expose(memory, rights); },
        std::move(done));
  }

  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override {
    const LinkId link = batch.front().link;
    Peer& peer = *links_[link.index];
    const PortCall call = Call();
    if (gate_ == nullptr) {
      const size_t accepted = queues().Post(endpoint(), peer.address, batch, ops, nullptr);
      if (!peer.has_taken_one_sided) [[unlikely]]
        peer.NoteOneSided(batch, accepted);
      return accepted;
    }

    const Gate::Entry entry = gate_->EnterPeer(*peer.gate);
    if (entry == Gate::Entry::kNever) adapter_.LinkDown(link, WorkError::kUnreachable);
    if (entry != Gate::Entry::kEntered) return 0;
    const size_t lent_before = peer.gate->lent;
    const size_t accepted = queues().Post(endpoint(), peer.address, batch, ops, &peer.gate->lent);
    gate_->LeavePeer(*peer.gate, peer.gate->lent - lent_before);
    return accepted;
  }

  Duration IdleTime(LinkId link) override {
    const Peer* peer = is_destroyed() ? nullptr : links_[link.index];
    return uses_sockets_ && peer != nullptr ? sockets_.IdleTime(*peer->name) : Duration::max();
  }

  bool Close(TimePoint now) override {
    // Behind a gate, peers in this process may keep the endpoint open, and the gate is the fence.
    if (gate_ != nullptr) is_shut_ = gate_->Close(now);
    if (!is_destroyed()) DestroyObjects();
    if (is_shut_ && gate_ != nullptr) shut_gate_ = std::move(gate_);
    if (remains_ == nullptr) shut_gate_ = nullptr;
    return is_shut_ && !is_closing_;
  }

 private:
  struct Peer {
    void NoteOneSided(std::span<const Work> batch, size_t accepted) {
      const auto first = std::ranges::find_if(
          batch, [](const Work& work) { return work.opcode != Opcode::kSend; });
      const auto index = static_cast<size_t>(first - batch.begin());
      if (first == batch.end() || index > accepted) return;
      has_taken_one_sided = index < accepted;
      refuses_one_sided = !has_taken_one_sided;
    }

    const std::string* name = nullptr;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    size_t links = 0;
    Gate::Peer* gate = nullptr;
    bool fences_by_key = false;
    bool has_lost_message = false;
    bool has_taken_one_sided = false;
    bool refuses_one_sided = false;
  };

  bool is_destroyed() const { return objects_ == nullptr; }
  Queues& queues() const { return *objects_->queues; }
  fid_ep* endpoint() const { return objects_->endpoint.get(); }

  PortCall Call() { return PortCall(spares_, uses_sockets_ ? &sockets_ : nullptr); }

  bool HasSocket(LinkId link) const {
    return links_[link.index] != nullptr && sockets_.Reaches(*links_[link.index]->name);
  }

  // All links to that endpoint are stuck behind the gap, and so would be any new one.
  void GiveUpAddresses(const std::vector<fi_addr_t>& addresses) {
    for (const auto& [link, owner] : owners_) {
      Peer* peer = links_[link.index];
      if (peer == nullptr || std::ranges::find(addresses, peer->address) == addresses.end())
        continue;
      peer->has_lost_message = true;
      adapter_.LinkDown(link, WorkError::kUnreachable);
    }
  }

  // It is tried only once; see FencedFid.
  void DestroyObjects() {
    bool closes = gate_ == nullptr;
    spares_ = {};
    if (!profile_.nic) remains_ = objects_;
    if (profile_.endpoints_on_loop()) {
      if (std::exchange(closes, false)) is_shut_ = objects_->endpoint.Close();
      objects_ = nullptr;
    }
    is_closing_ = true;
    adapter_.RunAside(
        kFenceJob,
        [objects = std::move(objects_), closes]() mutable {
          const bool has_closed = closes && objects->endpoint.Close();
          objects = nullptr;
          return has_closed;
        },
        [this](bool has_closed) {
          is_shut_ = is_shut_ || has_closed;
          is_closing_ = false;
        });
  }

  // For an endpoint that does not open.
  std::string RemedyFor(int result) const {
    if (gate_ != nullptr && (result == -FI_ENOSPC || result == -FI_ENODATA)) {
      return "; " + profile_.remedy + "or use the device shm";
    }
    if (!profile_.nic || result != -FI_ENOMEM) return {};
    const std::string low = MemlockWarning(SIZE_MAX);
    return ". It registers up to 28 MiB of packets, and " +
           (low.empty() ? "the NIC may be full; use huge pages or register less" : low);
  }

  int CreateEndpoint() {
    const Domain& domain = queues().domain();
    fi_av_attr attributes{};
    attributes.type = FI_AV_TABLE;
    int result = fi_av_open(domain.get(), &attributes, Out(objects_->addresses), nullptr);
    if (result == 0) {
      result = fi_endpoint(domain.get(), &domain.info(), Out(objects_->endpoint), nullptr);
    }
    if (result == 0 && gate_ != nullptr) {
      std::string name = gate_->name();
      result = fi_setname(&endpoint()->fid, name.data(), name.size() + 1);
    }
    if (result == 0 && profile_.nic) {
      fences_by_key_ = SetEfaOptions(*endpoint());
      fi_eq_attr queue{};
      result = fi_eq_open(domain.fabric(), &queue, Out(objects_->errors), nullptr);
      if (result == 0) result = fi_ep_bind(endpoint(), &objects_->errors->fid, 0);
    }
    if (result == 0) result = fi_ep_bind(endpoint(), &objects_->addresses->fid, 0);
    if (result == 0) {
      result = fi_ep_bind(endpoint(), &queues().completion_queue(), FI_TRANSMIT | FI_RECV);
    }
    return result == 0 ? fi_enable(endpoint()) : result;
  }

  Status Reach(Peer& peer) {
    if (gate_ != nullptr) {
      const Result<Gate::Peer*> added = gate_->Add(*peer.name);
      if (!added.ok()) return added.status();
      peer.gate = *added;
    } else if (peer.name->size() != name_.size() &&
               queues().domain().info().addr_format != FI_ADDR_STR) {
      return {
          Code::kUnavailable,
          "the peer's data address is malformed, or of another family; reach it without a proxy"};
    }
    // The slack ends a string, and keeps a false family from making the provider read past the end.
    const std::string padded = (gate_ != nullptr ? peer.gate->address : *peer.name) +
                               std::string(sizeof(sockaddr_storage), '\0');
    Status status;
    if (peer.address == FI_ADDR_NOTAVAIL) {
      const int inserted =
          fi_av_insert(objects_->addresses.get(), padded.data(), 1, &peer.address, 0, nullptr);
      if (inserted != 1) {
        peer.address = FI_ADDR_NOTAVAIL;
        status =
            FabricFailure("cannot add the peer's address", inserted < 0 ? inserted : -FI_EINVAL);
      }
    }
    if (gate_ != nullptr && status.ok() && !gate_->IsOpen(*peer.gate)) {
      // The provider may have entered an address that it could not map, which it does not survive.
      adapter_.RetireEndpoint(*this);
      status = {Code::kUnavailable, "the peer's endpoint has closed"};
    }
    if (!status.ok() && gate_ != nullptr) gate_->Remove(*std::exchange(peer.gate, nullptr));
    return status;
  }

  Adapter& adapter_;
  const FabricProfile& profile_;
  std::unique_ptr<Gate> gate_;
  std::shared_ptr<Objects> objects_;
  std::shared_ptr<Objects> remains_;  // A soft provider's, after the fence.
  std::unique_ptr<Gate> shut_gate_;
  bool uses_sockets_ = false;
  PeerSockets sockets_;
  Spares spares_;
  std::map<LinkId, uint64_t> owners_;  // LinkOptions::peer of each.
  std::set<uint64_t> barred_;          // Those that need another endpoint.
  std::string name_;
  std::map<std::string, Peer> peers_;
  std::vector<Peer*> links_;  // By link index.
  size_t peers_in_use_ = 0;
  size_t unconnected_links_ = 0;
  bool failed_ = false;
  bool is_shut_ = false;
  bool is_closing_ = false;
  bool fences_by_key_ = false;
};

}  // namespace

Result<std::shared_ptr<Port>> OpenSharedPort(Adapter& adapter, std::shared_ptr<Domain> domain,
                                             const FabricProfile& profile) {
  auto port = std::make_shared<SharedPort>(adapter, profile);
  if (Status status = port->Open(std::move(domain)); !status.ok()) return status;
  return {port};
}

}  // namespace fenceline::internal
