#pragma once

#include <fenceline/status.h>

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace fenceline::internal {

inline constexpr size_t kMinSecretBytes = 16;

// A shared secret, hashed. Having none is a secret too, which only others without one share.
class Secret {
 public:
  static Result<Secret> From(std::string_view text);
  bool present() const { return present_; }

 private:
  friend class Authenticator;
  std::array<unsigned char, 32> key_{};
  bool present_ = false;
};

// The challenge and response that start a control connection. Both ends prove the secret over both
// ends' nonces. The dialler proves first, so a stranger gets nothing to guess against.
class Authenticator {
 public:
  // Appends our opening to `out`.
  Authenticator(const Secret& secret, bool dials, std::string& out);

  // Consumes what it can of `in`, and appends replies to `out`. It fails with kRefused if the
  // secrets differ; still send `out` then, which tells the other end.
  Status Advance(std::string& in, std::string& out);
  bool done() const { return step_ == Step::kDone; }

 private:
  enum class Step : unsigned char { kOpening, kProof, kDone };

  Status OnOpening(std::string_view opening, std::string& out);
  Status OnProof(std::string_view proof, std::string& out);
  std::string Proof(bool of_dialler) const;

  const Secret& secret_;
  const bool dials_;
  Step step_ = Step::kOpening;
  std::string our_nonce_;
  std::string their_nonce_;
};

}  // namespace fenceline::internal
