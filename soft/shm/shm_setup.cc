// How an shm link comes up and ends. shm_link.cc has its traffic.
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

#include "soft/shm/shm_link.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/wire.h"

namespace fenceline::internal {

Result<std::string> ShmLink::Attach(LinkId link, const LinkOptions& options) {
  id_ = link;
  dials_ = options.dials;
  if (!dials_) {
    mailbox_name_ = SystemRandom();
    Result<Descriptor> mailbox = rendezvous_.OpenMailbox(mailbox_name_, token_);
    if (!mailbox.ok()) return mailbox.status();
    mailbox_ = std::move(*mailbox);
    // Now, while the peer can be told the cause.
    if (Status room = CheckRoomForDescriptors(2, "cannot take a link's descriptors"); !room.ok())
      return room;
  }
  return Encode(std::string_view(token_), mailbox_name_,
                static_cast<uint8_t>(rendezvous_.has_folder()));
}

Status ShmLink::Connect(LinkId /*link*/, std::string_view remote_address) {
  std::string_view token;
  uint64_t mailbox = 0;
  uint8_t in_folder = 0;
  if (!Decode(remote_address, token, mailbox, in_folder) || token.size() != kLinkTokenBytes) {
    return {Code::kUnavailable, "the peer's shm address is malformed"};
  }
  peers_token_ = token;
  if (dials_) {
    Result<Descriptor> memory = CreateRings();
    if (!memory.ok()) return memory.status();
    Result<MappedRings> rings = MapRings(*memory);
    if (!rings.ok()) return rings.status();
    auto [near, far] = Descriptor::UninheritedPair([] {
      std::array ends{-1, -1};
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
      return ends;
    });
    if (!near) return SystemFailure("cannot create a link's socket", errno);
    const Offer offer{.token = peers_token_, .memory = std::move(*memory), .bell = std::move(far)};
    if (Status status = rendezvous_.Send(mailbox, in_folder != 0, offer); !status.ok()) {
      return status;
    }
    rings_ = std::move(*rings);
    bell_ = std::move(near);
  }
  if (device_.Watch(EPOLL_CTL_ADD, (dials_ ? bell_ : mailbox_).get(), EPOLLIN, *this)) return {};
  return SystemFailure("cannot watch a link's socket", errno);
}

void ShmLink::OnReady(uint32_t /*events*/) {
  if (is_up_) return OnBell();
  dials_ ? OnAnswer() : OnMail();
}

void ShmLink::OnMail() {
  std::optional<Offer> offer = Rendezvous::Receive(mailbox_);
  if (!offer || offer->token != token_) return;
  CloseMailbox();
  if (!offer->bell) return void(Break(WorkError::kOther, EMFILE));
  Result<MappedRings> rings = MapRings(offer->memory);
  if (!rings.ok()) return void(Break(WorkError::kOther, rings.status().vendor_code()));
  rings_ = std::move(*rings);
  bell_ = std::move(offer->bell);
  if (!device_.Watch(EPOLL_CTL_ADD, bell_.get(), EPOLLIN, *this) ||
      send(bell_.get(), peers_token_.data(), kLinkTokenBytes, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    return void(Break(WorkError::kUnreachable, errno));
  }
  UseRings(false, token_);
}

// Anyone may take the name of a mailbox that has closed, but only the peer knows our token.
void ShmLink::OnAnswer() {
  std::string answer(kLinkTokenBytes, '\0');
  const ssize_t size = recv(bell_.get(), answer.data(), answer.size(), MSG_DONTWAIT);
  if (size < 0 && errno == EAGAIN) return;
  if (answer != token_) return void(Break(WorkError::kUnreachable, size < 0 ? errno : 0));
  UseRings(true, peers_token_);
}

void ShmLink::UseRings(bool dials, std::string_view acceptors_token) {
  ours_ = dials ? &rings_->dialler : &rings_->acceptor;
  theirs_ = dials ? &rings_->acceptor : &rings_->dialler;
  const auto salt = Load<uint64_t>(acceptors_token.data());
  out_ = {*ours_, salt};
  in_ = {*theirs_, salt};
  is_up_ = true;
  Wake();
  device_.LinkUp(id_);
}

void ShmLink::OnBell() {
  std::array<char, 64> rings;  // NOLINT(*-member-init): the kernel fills it.
  const ssize_t size = recv(bell_.get(), rings.data(), rings.size(), MSG_DONTWAIT);
  const bool has_ended = size == 0 || (size < 0 && errno != EAGAIN);
  Wake();
  if (!has_ended) return;
  // What the peer had sent and placed still counts.
  Receive();
  const bool has_more = !is_shut() && in_.is_stamped();
  if (is_shut() || has_more) return;
  if (!OnPlaced(theirs_->placed.load(std::memory_order_acquire))) return;
  Break(theirs_->refused.load(std::memory_order_acquire) != 0 ? WorkError::kRemoteAccess
                                                              : WorkError::kUnreachable);
}

void ShmLink::CloseMailbox() {
  if (!mailbox_) return;
  device_.Watch(EPOLL_CTL_DEL, mailbox_.get(), 0, *this);
  mailbox_ = Descriptor();
  rendezvous_.RemoveMailbox(mailbox_name_);
}

void ShmLink::Shut(WorkError cause) {
  CloseMailbox();
  if (linked()) awake_.Remove(*this);
  if (is_up_) {
    ours_->placed.store(placed(), std::memory_order_release);
    ours_->refused.store(cause == WorkError::kRemoteAccess ? 1 : 0, std::memory_order_release);
  }
  if (bell_) {
    // A child that was forked a moment ago may not have dropped its copy yet.
    device_.Watch(EPOLL_CTL_DEL, bell_.get(), 0, *this);
    shutdown(bell_.get(), SHUT_RDWR);
  }
  bell_ = Descriptor();
  rings_.reset();
}

}  // namespace fenceline::internal
