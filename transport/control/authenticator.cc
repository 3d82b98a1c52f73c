#include "transport/control/authenticator.h"

#include <sodium.h>

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr std::string_view kMagic = "FENCELN1";
constexpr size_t kNonceBytes = 32;
constexpr size_t kOpeningBytes = kMagic.size() + 1 + kNonceBytes;
constexpr size_t kProofBytes = crypto_auth_BYTES;

const unsigned char* Unsigned(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

Result<Secret> Secret::From(std::string_view text) {
  if (!text.empty() && text.size() < kMinSecretBytes) {
    return Failure(Code::kInvalidArgument,
                   "the secret has {} bytes and needs at least {}; make one with "
                   "`head -c 32 /dev/urandom | base64`",
                   text.size(), kMinSecretBytes);
  }
  if (sodium_init() < 0) return Status(Code::kUnavailable, "libsodium could not start");
  Secret secret;
  static_assert(sizeof secret.key_ == crypto_auth_KEYBYTES);
  secret.present_ = !text.empty();
  if (secret.present_) {
    crypto_generichash(secret.key_.data(), secret.key_.size(), Unsigned(text), text.size(), nullptr,
                       0);
  }
  return secret;
}

Authenticator::Authenticator(const Secret& secret, bool dials, std::string& out)
    : secret_(secret), dials_(dials), our_nonce_(kNonceBytes, '\0') {
  randombytes_buf(our_nonce_.data(), our_nonce_.size());
  out.append(kMagic).append(1, secret.present() ? '\1' : '\0').append(our_nonce_);
}

Status Authenticator::Advance(std::string& in, std::string& out) {
  if (step_ == Step::kOpening &&
      !kMagic.starts_with(std::string_view(in).substr(0, kMagic.size()))) {
    return {Code::kUnavailable, "the other end does not speak Fenceline; check the port"};
  }
  while (!done()) {
    const size_t needed = step_ == Step::kOpening ? kOpeningBytes : kProofBytes;
    if (in.size() < needed) break;
    const std::string_view bytes(in.data(), needed);
    Status status = step_ == Step::kOpening ? OnOpening(bytes, out) : OnProof(bytes, out);
    if (!status.ok()) return status;
    in.erase(0, needed);
  }
  return {};
}

Status Authenticator::OnOpening(std::string_view opening, std::string& out) {
  if ((opening[kMagic.size()] != '\0') != secret_.present()) {
    const bool dialler_has_it = dials_ == secret_.present();
    return Failure(Code::kRefused, "the {} has a secret and the {} has none; give both the same",
                   dialler_has_it ? "client" : "server", dialler_has_it ? "server" : "client");
  }
  their_nonce_ = opening.substr(kMagic.size() + 1);
  if (dials_) out += Proof(true);
  step_ = Step::kProof;
  return {};
}

Status Authenticator::OnProof(std::string_view proof, std::string& out) {
  const bool right = sodium_memcmp(proof.data(), Proof(!dials_).data(), kProofBytes) == 0;
  if (!dials_) out += right ? Proof(false) : std::string(kProofBytes, '\0');
  if (!right) return {Code::kRefused, "the secret differs; give client and server the same"};
  step_ = Step::kDone;
  return {};
}

std::string Authenticator::Proof(bool of_dialler) const {
  const std::string text =
      (of_dialler ? "D" : "L") + (dials_ ? our_nonce_ + their_nonce_ : their_nonce_ + our_nonce_);
  std::string proof(kProofBytes, '\0');
  crypto_auth(reinterpret_cast<unsigned char*>(proof.data()), Unsigned(text), text.size(),
              secret_.key_.data());
  return proof;
}

}  // namespace fenceline::internal
