#include "soft/shm/rendezvous.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"
#include "transport/device.h"

namespace fenceline::internal {
namespace {

constexpr std::string_view kMailboxPrefix = "fenceline-shm-";
constexpr const char* kShareAFolder =
    "shm needs both processes on one machine. In containers with networks of their own, give both "
    "a folder that they share, as shm:dir=FOLDER or in FENCELINE_SHM_DIR";

std::string FileName(uint64_t name) { return fmt::format("{}{:016x}", kMailboxPrefix, name); }

// Through the folder's descriptor, because an address has room for only 107 bytes.
std::string PathIn(const Descriptor& folder, std::string_view file) {
  return fmt::format("/proc/self/fd/{}/{}", folder.get(), file);
}

struct UnixAddress {
  // With no folder it is abstract.
  UnixAddress(const Descriptor& folder, std::string_view file) {
    const std::string path = folder ? PathIn(folder, file) : '\0' + std::string(file);
    size = offsetof(sockaddr_un, sun_path) + path.copy(storage.sun_path, sizeof storage.sun_path);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_un storage{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t size = 0;
};

Descriptor NewDatagramSocket() {
  return Descriptor::Uninherited(
      [] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

// The kernel then drops a stranger's datagram as it is sent. It could otherwise fill the queue, or
// bring a descriptor that takes long to close.
void AdmitOnly(const Descriptor& mailbox, std::string_view token) {
  constexpr uint32_t kWords = kLinkTokenBytes / sizeof(uint32_t);
  std::vector<sock_filter> program;
  for (uint32_t word = 0; word < kWords; ++word) {
    const uint32_t at = word * sizeof(uint32_t);
    const auto to_the_end = static_cast<uint8_t>(2 * (kWords - word) - 1);
    program.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, at));
    program.push_back(
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ntohl(Load<uint32_t>(&token[at])), 0, to_the_end));
  }
  program.push_back(BPF_STMT(BPF_RET | BPF_K, kLinkTokenBytes));
  program.push_back(BPF_STMT(BPF_RET | BPF_K, 0));
  const sock_fprog filter{.len = static_cast<uint16_t>(program.size()), .filter = program.data()};
  setsockopt(mailbox.get(), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter);
}

// A datagram with a token and two descriptors.
struct OfferMessage {
  using Numbers = std::array<int, 2>;

  OfferMessage() = default;
  OfferMessage(const OfferMessage&) = delete;
  OfferMessage& operator=(const OfferMessage&) = delete;

  std::array<char, kLinkTokenBytes> token{};
  iovec piece{.iov_base = token.data(), .iov_len = token.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Numbers))> control{};
  msghdr header{.msg_iov = &piece,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

// Only a socket that nobody has open refuses a connection. One that is being bound does too, for a
// moment. Its link then fails to come up, and the lane opens another.
void RemoveAbandonedMailboxes(const Descriptor& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(PathIn(folder, {}), error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string file = entry->path().filename();
    std::error_code ignored;
    if (!file.starts_with(kMailboxPrefix) || file.size() != FileName(0).size() ||
        !is_socket(entry->symlink_status(ignored))) {
      continue;
    }
    const UnixAddress address(folder, file);
    const Descriptor probe = NewDatagramSocket();
    if (probe && connect(probe.get(), address.get(), address.size) != 0 && errno == ECONNREFUSED) {
      unlinkat(folder.get(), file.c_str(), 0);
    }
  }
}

Status WithRemedy(const Status& failure, std::string_view remedy) {
  return {failure.code(), fmt::format("{}; {}", failure.message(), remedy), failure.vendor_code()};
}

}  // namespace

Result<Rendezvous> Rendezvous::Open(const std::string& folder) {
  Rendezvous rendezvous;
  if (folder.empty()) return rendezvous;
  std::error_code error;
  rendezvous.folder_ = std::filesystem::absolute(folder, error);
  if (error) return SystemFailure("cannot find the working folder", error.value());
  const Result<Descriptor> opened = rendezvous.OpenFolder(true);
  if (!opened.ok()) return opened.status();
  if (access(PathIn(*opened, {}).c_str(), F_OK) != 0 && errno == ENOENT) {
    return Status(Code::kUnavailable, "shm reaches its folder through /proc; mount that");
  }
  RemoveAbandonedMailboxes(*opened);
  return rendezvous;
}

Result<Descriptor> Rendezvous::OpenFolder(bool wanted) const {
  if (!wanted) return Descriptor();
  Descriptor folder = Descriptor::Uninherited(
      [&] { return open(folder_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC); });
  if (folder) return folder;
  const int error = errno;
  const Status failure = SystemFailure(
      fmt::format("cannot use '{}' for shm's sockets", Printable(folder_.native())), error);
  return error == EMFILE ? failure : WithRemedy(failure, "give the path of a folder that exists");
}

Result<Descriptor> Rendezvous::OpenMailbox(uint64_t name, std::string_view token) const {
  const Result<Descriptor> folder = OpenFolder(has_folder());
  if (!folder.ok()) return folder.status();
  const UnixAddress address(*folder, FileName(name));
  Descriptor mailbox = NewDatagramSocket();
  if (!mailbox) return SystemFailure("cannot create a link's socket", errno);
  AdmitOnly(mailbox, token);
  // Containers often run as different users. The folder's mode and the token keep others out.
  if (bind(mailbox.get(), address.get(), address.size) == 0 &&
      (!*folder ||
       fchmodat(folder->get(), FileName(name).c_str(), 0666, AT_SYMLINK_NOFOLLOW) == 0)) {
    return mailbox;
  }
  const int error = errno;
  if (!*folder) return SystemFailure("cannot bind a link's socket", error);
  RemoveMailbox(name);
  const Status failure = SystemFailure(
      fmt::format("cannot create a socket in '{}'", Printable(folder_.native())), error);
  return error == EACCES || error == EROFS
             ? WithRemedy(failure, "give the server a folder that it can write to")
             : failure;
}

void Rendezvous::RemoveMailbox(uint64_t name) const {
  if (has_folder()) unlink((folder_ / FileName(name)).c_str());
}

Status Rendezvous::Send(uint64_t name, bool in_folder, const Offer& offer) const {
  if (in_folder && !has_folder()) {
    return {Code::kRefused,
            "the peer has its shm sockets in a folder; give that to this side too, as "
            "shm:dir=FOLDER or in FENCELINE_SHM_DIR"};
  }
  const Result<Descriptor> folder = OpenFolder(in_folder);
  if (!folder.ok()) return folder.status();
  UnixAddress address(*folder, FileName(name));
  OfferMessage message;
  offer.token.copy(message.token.data(), message.token.size());
  message.header.msg_name = &address.storage;
  message.header.msg_namelen = address.size;
  const OfferMessage::Numbers numbers{offer.memory.get(), offer.bell.get()};
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof numbers);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), numbers.data(), sizeof numbers);
  const Descriptor sender = NewDatagramSocket();
  if (!sender) return SystemFailure("cannot create a link's socket", errno);
  if (sendmsg(sender.get(), &message.header, MSG_NOSIGNAL) >= 0) return {};
  const int error = errno;
  Status failure = SystemFailure(
      in_folder
          ? fmt::format("cannot reach the peer's shm socket in '{}'", Printable(folder_.native()))
          : "cannot reach the peer's shm socket",
      error);
  if (error != ECONNREFUSED && error != ENOENT) return failure;
  return WithRemedy(failure, has_folder() && !in_folder
                                 ? "the peer has no folder for its sockets, so give it this side's"
                                 : kShareAFolder);
}

std::optional<Offer> Rendezvous::Receive(const Descriptor& mailbox) {
  OfferMessage message;
  OfferMessage::Numbers numbers{-1, -1};
  ssize_t size = 0;
  auto [memory, bell] = Descriptor::UninheritedPair([&] {
    size = recvmsg(mailbox.get(), &message.header, MSG_CMSG_CLOEXEC);
    const cmsghdr* const rights = size >= 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
    if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
      std::memcpy(numbers.data(), CMSG_DATA(rights),
                  std::min(sizeof numbers, rights->cmsg_len - CMSG_LEN(0)));
    }
    return numbers;
  });
  if (size < 0) return std::nullopt;
  return Offer{.token = std::string(message.token.data(), size),
               .memory = std::move(memory),
               .bell = std::move(bell)};
}

}  // namespace fenceline::internal
