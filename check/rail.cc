#include "check/rail.h"

#include <thread>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::check {
namespace {

using namespace std::chrono_literals;
using Kind = DeviceEvent::Kind;

// After an event, so that latency is not that of waking up.
constexpr Duration kSpin = 100us;
// No step of the other end takes this long. Each has its own limit, and reports that itself.
constexpr Duration kLongestStep = 6 * kPatience;

// The other end has failed the check, and says why.
struct Abandoned : std::exception {};

[[noreturn]] void ThrowOutOfStep() {
  throw PeerLost({Code::kUnavailable, "the other end is out of step; install the same on both"});
}

void Layout(auto& finding, auto& detail, auto& remedy, auto&& fields) {
  fields(finding.verdict, detail, remedy, finding.bytes_per_s, finding.latency_ns,
         finding.error_after_ns);
}

Finding ParseFinding(std::string_view body) {
  Finding finding;
  std::string_view detail;
  std::string_view remedy;
  Reader reader(body);
  Layout(finding, detail, remedy, reader);
  if (!reader.complete() || finding.verdict > Verdict::kFail) ThrowOutOfStep();
  finding.detail = Printable(detail);
  finding.remedy = Printable(remedy);
  return finding;
}

}  // namespace

std::string_view ToString(MemoryKind kind) {
  return kind == MemoryKind::kPlain  ? "a plain region"
         : kind == MemoryKind::kPool ? "a pool"
                                     : "a read-only pool";
}

Rail::Rail(uint32_t index, RailName name) : index_(index), name_(std::move(name)) { Open(); }

void Rail::Open() {
  Result<std::unique_ptr<Device>> device = OpenDevice({.rails = {name_}});
  status_ = device.status();
  if (device.ok()) device_ = std::move(*device);
}

Finding Rail::Run(Peer& peer, Role role, Role target, const std::function<Finding(Rail&)>& check) {
  peer_ = &peer;
  role_ = role;
  is_target_ = role == target;
  if (device_ == nullptr && status_.ok()) Open();
  const Finding found = Attempt(check);
  const Finding cleaned = Attempt([](Rail& rail) { return rail.Disconnect(), Finding(); });
  Finding agreed = Confer(cleaned.verdict > found.verdict ? cleaned : found);
  // Only now have both ends fenced. After a failure the device is trusted with nothing more.
  const auto free = [](Rail& rail) { return rail.Free(), Finding(); };
  if (agreed.verdict == Verdict::kFail || Attempt(free).verdict == Verdict::kFail) Vanish();
  return agreed;
}

Finding Rail::Attempt(const std::function<Finding(Rail&)>& check) {
  try {
    if (!status_.ok()) throw Error(status_);
    return check(*this);
  } catch (const Abandoned&) {
    return {};
  } catch (const PeerLost&) {
    throw;
  } catch (const Error& error) {
    const bool listens = role_ == Role::kListener;
    return Fail(fmt::format("at the {}, {}", listens ? "listener" : "connector", error.what()), {});
  }
}

Finding Rail::Confer(const Finding& ours) {
  Note note{ours.verdict == Verdict::kFail ? Note::Kind::kFailure : Note::Kind::kFinding, {}};
  Layout(ours, ours.detail, ours.remedy, Writer(note.body));
  peer_->Send(index_, note);
  Finding first = ParseFinding(note.body);
  do {
    if (!Drive([&] { return peer_->NextKind(index_).has_value(); }, kLongestStep)) ThrowOutOfStep();
    note = peer_->Take(index_);
  } while (note.kind == Note::Kind::kStep);
  Finding second = ParseFinding(note.body);
  if (role_ == Role::kConnector) std::swap(first, second);
  const auto weight = [](const Finding& one) {
    return std::pair(one.verdict, !one.detail.empty());
  };
  return weight(second) > weight(first) ? second : first;
}

std::string Rail::Hear() {
  if (!Await([&] { return peer_->NextKind(index_).has_value(); }, kLongestStep) ||
      peer_->NextKind(index_) != Note::Kind::kStep) {
    ThrowOutOfStep();
  }
  return peer_->Take(index_).body;
}

uint64_t Rail::Swap(uint64_t ours) {
  Tell(Encode(ours));
  uint64_t theirs = 0;
  if (!Decode(Hear(), theirs)) ThrowOutOfStep();
  return theirs;
}

Segment Rail::Allocate(size_t bytes, MemoryKind kind) {
  const auto pages = std::make_shared<Pages>(Pages::Allocate(bytes).value());
  return Register({.bytes = pages->bytes().first(bytes),
                   .read_only = kind == MemoryKind::kReadOnlyPool,
                   .is_pool = kind != MemoryKind::kPlain,
                   .keys_ahead = kind != MemoryKind::kPlain},
                  pages);
}

Segment Rail::Register(const MemoryRange& range, std::shared_ptr<void> owner) {
  regions_.push_back({device_->Register(range), std::move(owner)});
  Command(Kind::kRegistered, "registering memory");
  return {range.bytes.data(), range.bytes.size(), regions_.back().id};
}

void Rail::Free() {
  for (; !regions_.empty(); regions_.pop_back()) {
    device_->Deregister(regions_.back().id);
    Command(Kind::kDeregistered, "deregistering memory");
  }
  message_ = {};
}

void Rail::Connect() {
  if (message_.data == nullptr) message_ = Allocate(8);
  const bool dials = role_ == Role::kConnector;
  is_up_ = false;
  link_error_ = WorkError::kNone;
  arrivals_ = 0;
  const LinkId link = device_->OpenLink({.dials = dials,
                                         .local_host = peer_->ends().local_host,
                                         .remote_address = peer_->ends().reached});
  Command(Kind::kLinkOpened, "opening a link");
  link_ = link;
  const auto await_up = [&] {
    if (Await([&] { return is_up_ || link_error_ != WorkError::kNone; }) && is_up_) return;
    throw NoPath(Failure(Code::kUnavailable, "the link does not come up: {}",
                         link_error_ == WorkError::kNone ? "no answer" : ToString(link_error_)));
  };
  if (dials) Tell(result_->address);
  if (const Status status = device_->Connect(link_, Hear()); !status.ok()) throw Error(status);
  if (!dials && result_->comes_up_alone) await_up();
  if (!dials) Tell(result_->address);
  await_up();
  Swap();
  SendMessage();
  if (!Await([&] { return arrivals_ > 0; })) throw NoPath({Code::kTimeout, "no message arrives"});
  arrivals_ = 0;
  Swap();
}

void Rail::SendMessage() {
  const Status sent = Perform({.opcode = Opcode::kSend, .local = message_});
  if (!sent.ok()) throw NoPath({sent.code(), "a message of 8 bytes " + sent.message()});
}

void Rail::Announce() {
  if (!is_target_) return SendMessage();
  if (!Await([&] { return arrivals_ > 0; }, kLongestStep)) {
    throw Error({Code::kTimeout, "no message arrives"});
  }
  --arrivals_;
}

RemoteKey Rail::Share(const Segment& memory, Rights rights) {
  RemoteKey key;
  if (is_target_) {
    const GrantId grant = device_->Grant(link_, memory.region, BytesOf(memory), rights);
    Command(Kind::kGranted, "making a key");
    grant_ = grant;
    key = result_->key;
    Tell(Encode(key.address, key.key));
  } else if (!Decode(Hear(), key.address, key.key)) {
    ThrowOutOfStep();
  }
  return key;
}

void Rail::Start(const Traffic& traffic) {
  traffic_ = traffic;
  posted_ = succeeded_ = 0;
  error_ = WorkError::kNone;
  Post();
}

Status Rail::Finish(Duration patience) {
  const auto idle = [&] { return in_flight_ == 0 && posted_ >= traffic_.count; };
  const bool has_ended = Await([&] { return idle() || error_ != WorkError::kNone; }, patience);
  if (!has_ended) return Failure(Code::kTimeout, "has not ended in {}", RoundDuration(patience));
  if (error_ == WorkError::kNone) return {};
  return Failure(Code::kUnavailable, "has failed: {} ({})", ToString(error_), error_words_);
}

void Rail::Revoke() {
  if (!grant_) return;
  device_->Revoke(std::exchange(grant_, {}), Quiet::kNo);
  Command(Kind::kRevoked, "the fence of a key");
}

void Rail::Close() {
  StopPosting();
  if (!link_) return;
  device_->CloseLink(std::exchange(link_, {}), Quiet::kNo);
  Command(Kind::kLinkClosed, "the fence of a link");
}

void Rail::Disconnect() {
  Revoke();
  Close();
}

void Rail::Vanish() {
  device_ = nullptr;
  regions_.clear();
  message_ = {};
  link_ = {};
  grant_ = {};
  awaited_.reset();
  in_flight_ = 0;
  StopPosting();
}

void Rail::Command(Kind end, std::string_view what) {
  awaited_ = end;
  if (!Drive([&] { return !awaited_; }, kPatience)) {
    throw Error(Failure(Code::kTimeout, "{} has not ended in {}; see `dmesg`", what,
                        RoundDuration(kPatience)));
  }
  if (!result_->status.ok()) throw Error(result_->status);
}

bool Rail::Await(const std::function<bool()>& done, Duration patience) {
  const auto has_failed = [&] { return peer_->NextKind(index_) == Note::Kind::kFailure; };
  const bool in_time = Drive([&] { return has_failed() || done(); }, patience);
  if (has_failed()) throw Abandoned();
  return in_time;
}

bool Rail::Drive(const std::function<bool()>& done, Duration patience) {
  const TimePoint start = Now();
  for (TimePoint busy_at = start; !done();) {
    const TimePoint now = Now();
    if (Poll()) busy_at = now;
    if (done()) break;
    if (now - start > patience) return false;
    if (now - peer_polled_at_ > kSpin) {
      peer_->Poll(device_.get());
      peer_polled_at_ = now;
    } else if (now - busy_at < kSpin) {
      std::this_thread::yield();
    } else {
      Waits waits;
      const Duration longest = device_ != nullptr ? device_->Arm(now, waits) : patience;
      peer_->Sleep(std::move(waits), longest);
      peer_polled_at_ = {};
    }
  }
  return true;
}

void Rail::Post() {
  while (posted_ < traffic_.count && in_flight_ < traffic_.depth && error_ == WorkError::kNone) {
    Segment local = traffic_.local;
    Work work{.opcode = traffic_.opcode,
              .link = link_,
              .id = ++last_id_,
              .local = {&local, 1},
              .remote = traffic_.remote};
    const size_t shift = posted_ % 2 * traffic_.shift;
    work.opcode == Opcode::kRead ? void(work.remote.address += shift) : void(local.data += shift);
    if (device_->Post({&work, 1}) == 0) return;
    ++posted_;
    ++in_flight_;
  }
}

bool Rail::Poll() {
  if (device_ == nullptr) return false;
  const std::span<const DeviceEvent> events = device_->Poll(Now(), true);
  for (const DeviceEvent& event : events) {
    if (event.kind == awaited_) {
      awaited_.reset();
      result_ = event.result != nullptr ? *event.result : CommandResult();
    }
    switch (event.kind) {
      case Kind::kCompleted:
        --in_flight_;
        if (event.error == WorkError::kNone) {
          ++succeeded_;
        } else if (error_ == WorkError::kNone) {
          error_ = event.error;
          error_words_ = event.message.empty() ? fmt::format("vendor code {}", event.vendor_code)
                                               : std::string(Bytes(event.message).text());
        }
        break;
      case Kind::kReceived: ++arrivals_; break;
      case Kind::kLinkUp: is_up_ = true; break;
      case Kind::kLinkDown: link_error_ = event.error; break;
      default: break;
    }
  }
  const bool has_moved = !events.empty();
  Post();
  return has_moved;
}

}  // namespace fenceline::check
