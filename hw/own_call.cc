#include "hw/own_call.h"

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <set>

#include "transport/base/fork_guard.h"
#include "transport/base/signals.h"

namespace fenceline::internal {
namespace {

// Those that the libraries have opened for us. Never destroyed, as they close some during exit.
std::set<int>& Opened(const ForkGuard& /*guard*/) {
  static auto* const opened = new std::set<int>;
  return *opened;
}

int Keep(const ForkGuard& guard, int fd) {
  if (fd >= 0) Opened(guard).insert(fd);
  guard.Withhold(fd);
  return fd;
}

template <typename Open>
int OpenOne(Open open) {
  const ForkGuard guard;
  return Keep(guard, open());
}

template <typename Open>
int OpenPair(const int* ends, Open open) {
  const ForkGuard guard;
  if (open() != 0) return -1;
  Keep(guard, ends[0]);
  Keep(guard, ends[1]);
  return 0;
}

bool IsOurs() { return OwnCall::is_under_way(); }

// Each library has its own, because another copy of Fenceline may have redirected one before us.
// Under a ForkGuard, `previous.close` is not called, as that copy would take its own guard.
template <Supervised kLibrary>
struct Imports {
  static inline struct {
    int (*close)(int);
    int (*open)(const char*, int, ...);
    int (*socket)(int, int, int);
    int (*accept)(int, sockaddr*, socklen_t*);
    int (*socketpair)(int, int, int, int*);
    int (*pipe)(int*);
    int (*pipe2)(int*, int);
    int (*epoll_create)(int);
    int (*eventfd)(unsigned, int);
    int (*shm_open)(const char*, int, mode_t);
    void* (*mmap)(void*, size_t, int, int, int, off_t);
    int (*sigaction)(int, const struct sigaction*, struct sigaction*);
    int (*pthread_create)(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
    ibv_context* (*open_device)(ibv_device*);
    int (*close_device)(ibv_context*);
    ibv_comp_channel* (*create_channel)(ibv_context*);
    int (*destroy_channel)(ibv_comp_channel*);
  } previous{};

  // A forked child keeps these, as fclose() could close one unseen. Such a file holds nothing
  // alive.
  static int OpenFile(const char* path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
    const mode_t mode = creates ? va_arg(more, mode_t) : 0;
    va_end(more);
    return previous.open(path, IsOurs() ? flags | O_CLOEXEC : flags, mode);
  }

  static void RedirectDescriptors(ImportTable& imports) {
    // First, so that nothing is ever withheld whose closing would go unseen.
    imports.Redirect("close", previous.close, [](int fd) {
      if (const ForkGuard guard; Opened(guard).erase(fd) != 0) {
        guard.Forget(fd);
        return close(fd);
      }
      return previous.close(fd);
    });
    imports.Redirect("open", previous.open, &OpenFile);
    imports.Redirect("socket", previous.socket, [](int family, int type, int protocol) {
      if (!IsOurs()) return previous.socket(family, type, protocol);
      return OpenOne([&] { return socket(family, type | SOCK_CLOEXEC, protocol); });
    });
    imports.Redirect("accept", previous.accept, [](int listener, sockaddr* peer, socklen_t* size) {
      if (!IsOurs()) return previous.accept(listener, peer, size);
      // It must not wait under the guard.
      fcntl(listener, F_SETFL, fcntl(listener, F_GETFL) | O_NONBLOCK);
      return OpenOne([&] { return accept4(listener, peer, size, SOCK_CLOEXEC); });
    });
    imports.Redirect(
        "socketpair", previous.socketpair, [](int family, int type, int protocol, int* ends) {
          if (!IsOurs()) return previous.socketpair(family, type, protocol, ends);
          return OpenPair(ends,
                          [&] { return socketpair(family, type | SOCK_CLOEXEC, protocol, ends); });
        });
    imports.Redirect("pipe", previous.pipe, [](int* ends) {
      if (!IsOurs()) return previous.pipe(ends);
      return OpenPair(ends, [&] { return pipe2(ends, O_CLOEXEC); });
    });
    imports.Redirect("pipe2", previous.pipe2, [](int* ends, int flags) {
      if (!IsOurs()) return previous.pipe2(ends, flags);
      return OpenPair(ends, [&] { return pipe2(ends, flags | O_CLOEXEC); });
    });
    imports.Redirect("epoll_create", previous.epoll_create, [](int size) {
      if (!IsOurs()) return previous.epoll_create(size);
      return OpenOne([] { return epoll_create1(EPOLL_CLOEXEC); });
    });
    imports.Redirect("eventfd", previous.eventfd, [](unsigned count, int flags) {
      if (!IsOurs()) return previous.eventfd(count, flags);
      return OpenOne([&] { return eventfd(count, flags | EFD_CLOEXEC); });
    });
  }

  static void RedirectSharedMemory(ImportTable& imports) {
    imports.Redirect("shm_open", previous.shm_open, [](const char* name, int flags, mode_t mode) {
      if (!IsOurs()) return previous.shm_open(name, flags, mode);
      return OpenOne([&] { return previous.shm_open(name, flags, mode); });
    });
    const auto map = [](void* at, size_t bytes, int rights, int flags, int fd, off_t offset) {
      if (!IsOurs() || fd < 0 || (flags & MAP_SHARED) == 0) {
        return previous.mmap(at, bytes, rights, flags, fd, offset);
      }
      const ForkGuard guard;
      void* const mapped = mmap(at, bytes, rights, flags, fd, offset);
      if (mapped != MAP_FAILED) madvise(mapped, bytes, MADV_DONTFORK);
      return mapped;
    };
    imports.Redirect("mmap", previous.mmap, map);
    imports.Redirect("mmap64", previous.mmap, map);
  }

  static void RedirectSignals(ImportTable& imports) {
    imports.Redirect("sigaction", previous.sigaction,
                     [](int signal, const struct sigaction* action, struct sigaction* before) {
                       return previous.sigaction(signal, IsOurs() ? nullptr : action, before);
                     });
    imports.Redirect(
        "pthread_create", previous.pthread_create,
        [](pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*), void* with) {
          if (!IsOurs()) return previous.pthread_create(thread, attributes, run, with);
          const SignalsBlocked blocked;
          return previous.pthread_create(thread, attributes, run, with);
        });
  }

  static void RedirectVerbs(ImportTable& imports) {
    imports.Redirect("ibv_close_device", previous.close_device, [](ibv_context* context) {
      StopWithholding({context->cmd_fd, context->async_fd});
      return previous.close_device(context);
    });
    imports.Redirect("ibv_open_device", previous.open_device, [](ibv_device* device) {
      ibv_context* const context = previous.open_device(device);
      if (IsOurs() && context != nullptr)
        WithholdFromChildren({context->cmd_fd, context->async_fd});
      return context;
    });
    imports.Redirect("ibv_destroy_comp_channel", previous.destroy_channel,
                     [](ibv_comp_channel* channel) {
                       StopWithholding({channel->fd});
                       return previous.destroy_channel(channel);
                     });
    imports.Redirect("ibv_create_comp_channel", previous.create_channel, [](ibv_context* context) {
      ibv_comp_channel* const channel = previous.create_channel(context);
      if (IsOurs() && channel != nullptr) WithholdFromChildren({channel->fd});
      return channel;
    });
  }

  static void RedirectAll(ImportTable& imports) {
    RedirectDescriptors(imports);
    RedirectSharedMemory(imports);
    RedirectSignals(imports);
    RedirectVerbs(imports);
  }
};

}  // namespace

void Supervise(Supervised library, ImportTable& imports) {
  switch (library) {
    case Supervised::kLibfabric: return Imports<Supervised::kLibfabric>::RedirectAll(imports);
    case Supervised::kLibcurl: return Imports<Supervised::kLibcurl>::RedirectAll(imports);
  }
}

void WithholdFromChildren(std::initializer_list<int> descriptors) {
  const ForkGuard guard;
  for (const int fd : descriptors) guard.Withhold(fd);
}

void StopWithholding(std::initializer_list<int> descriptors) {
  const ForkGuard guard;
  for (const int fd : descriptors) guard.Forget(fd);
}

}  // namespace fenceline::internal
