// A back end's remote keys.
#pragma once

#include <fenceline/callback.h>
#include <fenceline/status.h>

#include <memory>

#include "transport/device.h"

namespace fenceline::internal {

// Destroying it withdraws it too, but does not tell whether that worked.
class Key {
 public:
  virtual ~Key() = default;
  virtual RemoteKey remote() const = 0;
  // It is called aside until it returns true, which says that the key admits nothing new. A write
  // that has begun may go on, unless Endpoint::FencesByKey().
  [[nodiscard]] virtual bool Withdraw() { return true; }
  // The same for a key that a fenced peer may still try.
  [[nodiscard]] virtual bool Retire() { return Withdraw(); }
};

// A key that something else keeps alive.
class BorrowedKey final : public Key {
 public:
  explicit BorrowedKey(RemoteKey remote) : remote_(remote) {}
  RemoteKey remote() const override { return remote_; }

 private:
  const RemoteKey remote_;
};

using KeyCallback = Callback<void(Result<std::unique_ptr<Key>>)>;
using StatusCallback = Callback<void(const Status&)>;

}  // namespace fenceline::internal
