// NETLINK_RDMA. The program gets a socket of the family that is kept for users, where no kernel
// listens. So each request fails, and is then answered from here.
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <span>

#include "soft/nic/libc/stand_in.h"
#include "soft/nic/netlink.h"
#include "transport/base/descriptor.h"

namespace fenceline::nic {
namespace {

// A socket's mode means nothing, so it can tell ours from others.
constexpr mode_t kNetlinkMark = S_ISVTX | 0660;

ssize_t AnswerIfOurs(ssize_t result, int file, const iovec* parts, size_t count) {
  struct stat found{};
  if (result >= 0 || errno != ECONNREFUSED || fstat(file, &found) != 0 ||
      found.st_mode != (S_IFSOCK | kNetlinkMark)) {
    return result;
  }
  std::string request;
  for (const iovec& part : std::span(parts, count))
    request.append(static_cast<const char*>(part.iov_base), part.iov_len);
  sockaddr_nl asker{};
  socklen_t size = sizeof asker;
  auto* address = reinterpret_cast<sockaddr*>(&asker);
  const internal::Descriptor kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_USERSOCK));
  if (!kernel || getsockname(file, address, &size) != 0) return -1;
  asker.nl_groups = 0;
  for (const std::string& answer : AnswerNetlink(request, asker.nl_pid)) {
    sendto(kernel.get(), answer.data(), answer.size(), MSG_DONTWAIT, address, size);
  }
  return std::ssize(request);
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage)
extern "C" {

FL_STAND_IN(int, socket, int family, int type, int protocol) {
  if (family != AF_NETLINK || protocol != NETLINK_RDMA)
    return FL_REPLACED(socket)(family, type, protocol);
  const int file = FL_REPLACED(socket)(family, type, NETLINK_USERSOCK);
  if (file >= 0) fchmod(file, kNetlinkMark);
  return file;
}

FL_STAND_IN(ssize_t, sendmsg, int file, const msghdr* message, int flags) {
  const ssize_t result = FL_REPLACED(sendmsg)(file, message, flags);
  return result >= 0 || errno != ECONNREFUSED
             ? result
             : AnswerIfOurs(result, file, message->msg_iov, message->msg_iovlen);
}

FL_STAND_IN(ssize_t, sendto, int file, void* data, size_t bytes, int flags, const sockaddr* to,
            socklen_t size) {
  const iovec part{data, bytes};
  return AnswerIfOurs(FL_REPLACED(sendto)(file, data, bytes, flags, to, size), file, &part, 1);
}

FL_STAND_IN(ssize_t, send, int file, void* data, size_t bytes, int flags) {
  const iovec part{data, bytes};
  return AnswerIfOurs(FL_REPLACED(send)(file, data, bytes, flags), file, &part, 1);
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage)

}  // namespace fenceline::nic
