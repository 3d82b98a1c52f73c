#include "tests/support/forged_peer.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "fault/checker.h"
#include "soft/shm/rendezvous.h"
#include "soft/shm/shm_device.h"
#include "soft/tcp/tcp_device.h"
#include "soft/tcp/tcp_link.h"
#include "transport/base/wire.h"

namespace fenceline::internal {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr std::string_view kOwnToken = "the forged token";

std::pair<Descriptor, Descriptor> SocketPair() {
  std::array<int, 2> ends{};
  FL_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

template <typename T>
std::string BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

bool AllZero(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte one) { return one == std::byte{0}; });
}

}  // namespace

ForgedPeer::ForgedPeer(const std::string& device) : is_shm_(device == "shm") {
  device_ =
      std::make_unique<Checker>((is_shm_ ? OpenShmDevice({}) : OpenTcpDevice()).value(),
                                [this](const std::string& what) { violations_.push_back(what); });
  link_ = device_->OpenLink({});
  Poll();
  is_shm_ ? JoinOverShm(address_) : JoinOverTcp(address_);
  for (const Rights rights : {Rights::kWrite, Rights::kRead}) {
    const Segment range = Allocate(kGrantBytes);
    grants_.push_back(device_->Grant(link_, range.region, {range.data, range.bytes}, rights));
    Poll();
  }
  FL_CHECK(is_up_ && keys_.size() == 2);
}

void ForgedPeer::JoinOverTcp(const std::string& address) {
  FL_CHECK(device_->Connect(link_, kOwnToken).ok());
  auto [near, far] = SocketPair();
  FL_CHECK(device_->AdoptSocket(far, address));
  socket_ = std::move(near);
}

void ForgedPeer::JoinOverShm(const std::string& address) {
  FL_CHECK(device_->Connect(link_, Encode(kOwnToken, uint64_t{0}, uint8_t{0})).ok());
  std::string_view token;
  uint64_t mailbox = 0;
  uint8_t in_folder = 0;
  FL_CHECK(Decode(address, token, mailbox, in_folder));
  auto [near, far] = SocketPair();
  const Offer offer{
      .token = std::string(token), .memory = CreateRings().value(), .bell = std::move(far)};
  rings_ = MapRings(offer.memory).value();
  cursor_ = {rings_->dialler, Load<uint64_t>(token.data())};
  FL_CHECK(Rendezvous().Send(mailbox, false, offer).ok());
  socket_ = std::move(near);
}

Segment ForgedPeer::Allocate(size_t bytes) {
  const std::span<std::byte> inner =
      std::span(memory_.emplace_back(bytes + 2 * kGuardBytes)).subspan(kGuardBytes, bytes);
  const RegionId region = device_->Register({.bytes = inner});
  Poll();
  return {.data = inner.data(), .bytes = bytes, .region = region};
}

std::string ForgedPeer::Frame(const std::vector<Block>& blocks, std::string_view payload) const {
  const auto count = static_cast<uint32_t>(blocks.size());
  std::string table;
  for (const Block& block : blocks) table += BytesOf(block);
  if (!is_shm_) return BytesOf(FrameHeader{.blocks = count}) + table + std::string(payload);
  const RecordHeader header{.blocks = count,
                            .payload_bytes = static_cast<uint32_t>(payload.size())};
  std::string record = BytesOf(header);
  record.resize(header.payload_offset() - RecordHeader::kOffset);
  return record + std::string(payload) + table;
}

void ForgedPeer::Send(std::string_view bytes) {
  if (is_shm_) {
    bytes = bytes.substr(0, kLongestRecord.record_bytes() - RecordHeader::kOffset);
    std::byte* const start = cursor_.record() + RecordHeader::kOffset;
    CopyBytes(std::as_bytes(std::span(bytes)), start);
    RecordHeader header;
    std::memcpy(&header, start, sizeof header);
    cursor_.Stamp();
    cursor_.Skip(header.record_bytes());
    bytes = "!";
  }
  send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

void ForgedPeer::SayPlaced(uint32_t total) {
  if (!is_shm_) return Send(BytesOf(FrameHeader{.blocks = 0, .placed = total}));
  rings_->dialler.placed = total;
}

void ForgedPeer::Consume(uint64_t claimed) {
  if (is_shm_) rings_->dialler.consumed = claimed;
  std::array<char, 65536> ignored{};
  while (recv(socket_.get(), ignored.data(), ignored.size(), 0) > 0) {
  }
}

void ForgedPeer::HangUp() { socket_ = Descriptor(); }

void ForgedPeer::Post(Opcode opcode, size_t bytes) {
  if (opcode == Opcode::kSend) bytes = std::min(bytes, kCopiedSendBytes);
  const std::array pieces{Allocate(bytes / 3), Allocate(bytes - bytes / 3)};
  const Work work{.opcode = opcode, .link = link_, .id = ++posted_, .local = pieces, .remote = {}};
  device_->Post({&work, 1});
}

void ForgedPeer::RevokeWritable() {
  if (written_at_revoke_) return;
  device_->Revoke(grants_.front(), Quiet::kYes);
  Poll();
  written_at_revoke_ = written();
}

std::string_view ForgedPeer::written() const {
  return {reinterpret_cast<const char*>(&memory_.front()[kGuardBytes]), kGrantBytes};
}

void ForgedPeer::Poll() {
  using Kind = DeviceEvent::Kind;
  for (const DeviceEvent& event : device_->Poll(std::chrono::steady_clock::now(), true)) {
    if (event.kind == Kind::kLinkOpened) address_ = event.result->address;
    if (event.kind == Kind::kGranted) keys_.push_back(event.result->key);
    if (event.kind == Kind::kLinkDown) failure_ = event.error;
    if (event.kind == Kind::kCompleted && event.error == WorkError::kNone) ++succeeded_;
    if (event.kind == Kind::kReceived) {
      messages_.emplace_back(reinterpret_cast<const char*>(event.message.data()),
                             event.message.size());
    }
    is_up_ = is_up_ || event.kind == Kind::kLinkUp;
    is_closed_ = is_closed_ || event.kind == Kind::kLinkClosed;
  }
}

std::vector<std::string> ForgedPeer::Finish() {
  Poll();
  device_->CloseLink(link_, Quiet::kNo);
  Poll();
  if (!is_closed_) violations_.emplace_back("the link did not close in one poll");
  for (const std::span<const std::byte> bytes : memory_) {
    if (!AllZero(bytes.first(kGuardBytes)) || !AllZero(bytes.last(kGuardBytes))) {
      violations_.emplace_back("a byte beside a buffer has changed");
    }
  }
  if (!AllZero(memory_.at(1))) violations_.emplace_back("a grant for reading was written to");
  if (written_at_revoke_.value_or(std::string(written())) != written()) {
    violations_.emplace_back("a byte has changed after the revoke");
  }
  return violations_;
}

namespace {

// Its numbers are mostly small, so that they often hit what is valid.
class Script {
 public:
  explicit Script(std::string_view bytes) : rest_(bytes) {}

  bool ended() const { return rest_.empty(); }
  std::string_view Take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  uint8_t Byte() { return ended() ? 0 : Take(1).front(); }
  uint64_t Number() {
    const uint8_t first = Byte();
    if (first < 96) return 0;
    if (first < 208) return first % 16;
    if (first < 244) return uint64_t{Byte()} << first % 10;
    return first < 250 ? uint64_t{1} << Byte() % 64 : uint64_t{0} - Byte();
  }

 private:
  std::string_view rest_;
};

void SendFrame(ForgedPeer& peer, Script& script) {
  std::vector<Block> blocks(script.Byte() % 4);
  size_t payload = blocks.empty() ? script.Number() : 0;
  for (Block& block : blocks) {
    const uint8_t pick = script.Byte();
    const auto kind = static_cast<Block::Kind>(pick < 250 ? 1 + pick % 4 : pick % 8);
    const bool reads = (kind == Block::Kind::kRead) != (pick % 32 >= 28);
    block = {.kind = kind,
             .has_immediate = static_cast<uint8_t>(pick / 128),
             .bytes = static_cast<uint32_t>(script.Number()),
             .key = (reads ? peer.readable() : peer.writable()).key + (pick % 64 == 1 ? 1 : 0),
             .offset = script.Number(),
             .rest = static_cast<uint32_t>(script.Number())};
    payload += block.bytes;
  }
  const std::string frame = peer.Frame(blocks, std::string(payload % 70'000, 'x'));
  const size_t first = script.Byte() < 200 ? frame.size() : script.Number();
  peer.Send(frame.substr(0, first));
  if (first >= frame.size()) return;
  peer.Poll();
  if (script.Byte() < 32) peer.RevokeWritable();
  peer.Send(frame.substr(first));
}

}  // namespace

std::vector<std::string> PlayForgedPeer(const std::string& device, std::string_view bytes) {
  ForgedPeer peer(device);
  for (Script script(bytes); !script.ended() && !peer.failure();) {
    const uint8_t step = script.Byte();
    if (step < 128) {
      SendFrame(peer, script);
    } else if (step < 176) {
      peer.Post(static_cast<Opcode>(step % 3), script.Number() % 400'000);
    } else if (step < 184) {
      peer.Send(script.Take(script.Byte()));
    } else if (step < 192) {
      peer.SayPlaced(script.Number());
    } else if (step < 208) {
      peer.Consume(script.Number());
    } else if (step < 210) {
      step % 2 == 0 ? peer.RevokeWritable() : peer.HangUp();
    } else {
      peer.Poll();
    }
  }
  return peer.Finish();
}

}  // namespace fenceline::internal
