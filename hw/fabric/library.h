// libfabric, loaded when first asked for. Only these few functions are real symbols; the rest of
// its interface is inline and calls through the objects.
#pragma once

#include <fenceline/status.h>
#include <rdma/fabric.h>
#include <sys/types.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace fenceline::internal {

struct Libfabric {
  decltype(&::fi_getinfo) getinfo = nullptr;
  decltype(&::fi_freeinfo) freeinfo = nullptr;
  decltype(&::fi_dupinfo) dupinfo = nullptr;
  decltype(&::fi_fabric) fabric = nullptr;
  const char* (*strerror)(int) = nullptr;
  // Of the libibverbs that it has brought along, if any.
  int (*ibv_is_fork_initialized)() = nullptr;
  uint32_t version = 0;  // Of the library that was loaded.
  pid_t loaded_by = 0;

  std::string VersionText() const;
};

// Loads FENCELINE_LIBFABRIC, or else libfabric.so.1, once. It is never unloaded.
const Result<Libfabric>& LoadLibfabric();

// "WHAT: libfabric's words", for a negative return value. The library must be loaded.
Status FabricFailure(std::string_view what, int64_t result);

// A zeroed structure, with room for the fields that a newer library reads or writes at its end.
template <typename Structure>
struct Padded : Structure {
  Padded() : Structure{} {}
  std::array<uint64_t, 8> later_fields{};
};

struct InfoDeleter {
  void operator()(fi_info* info) const { LoadLibfabric()->freeinfo(info); }
};
using Info = std::unique_ptr<fi_info, InfoDeleter>;

struct FidCloser {
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <typename Object>
using Fid = std::unique_ptr<Object, FidCloser>;

// For an object that a fence rests on. A close that failed cannot be tried again: EFA frees its own
// record and leaves the NIC's. So that fence never ends.
template <typename Object>
class FencedFid : public Fid<Object> {
 public:
  FencedFid() = default;
  explicit FencedFid(Fid<Object> object) : Fid<Object>(std::move(object)) {}

  [[nodiscard]] bool Close() {
    if (Object* object = this->release()) is_stuck_ = fi_close(&object->fid) != 0;
    return !is_stuck_;
  }

 private:
  bool is_stuck_ = false;
};

// Fills a Fid through a C function's output parameter.
template <typename Object>
class Out {
 public:
  explicit Out(Fid<Object>& owner) : owner_(owner) {}
  Out(const Out&) = delete;
  Out& operator=(const Out&) = delete;
  ~Out() { owner_.reset(object_); }
  operator Object**() { return &object_; }

 private:
  Fid<Object>& owner_;
  Object* object_ = nullptr;
};

// The libraries that libfabric brings along, such as PSM, install signal handlers as they load or
// start, where no OwnCall reaches. This puts the application's own back when it goes out of scope.
class SignalKeeper {
 public:
  SignalKeeper();
  SignalKeeper(const SignalKeeper&) = delete;
  SignalKeeper& operator=(const SignalKeeper&) = delete;
  ~SignalKeeper();

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
  std::array<struct sigaction, kSignals.size()> before_{};
};

}  // namespace fenceline::internal
