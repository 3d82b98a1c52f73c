#include "hw/gpu/staging_target.h"

#include <cstring>
#include <vector>

namespace fenceline::internal {

RemoteKey StagingTarget::Grant(std::shared_ptr<const GpuMemory> gpu, std::span<std::byte> bytes,
                               Rights rights) {
  uint64_t key = 0;
  do {
    key = uint64_t{token_} << 32 | ++last_serial_;
  } while (exposed_.contains(key));
  exposed_[key] = {.gpu = std::move(gpu), .bytes = bytes, .rights = rights};
  return {.address = kStagedAddress, .key = key};
}

void StagingTarget::Revoke(uint64_t key, Callback<void()> done) {
  Exposed& exposed = exposed_.at(key);
  exposed.on_revoked = std::move(done);
  ++exposed.copies;
  EndCopy(key);
}

void StagingTarget::EndCopy(uint64_t key) {
  Exposed& exposed = exposed_.at(key);
  if (--exposed.copies == 0 && exposed.on_revoked) exposed_.extract(key).mapped().on_revoked();
}

void StagingTarget::OnMessage(const StagingMessage& message) {
  if (has_failed()) return;
  if (message.kind == StagingMessage::Kind::kOpen) {
    if (peers_token_ != 0 || message.from == 0) return;
    peers_token_ = message.from;
    return MakeSlots();
  }
  const Slot& slot = slots_[message.slot];
  if (slots_grant_ && message.from == peers_token_ && message.turn == slot.turn + 1 &&
      !slot.is_copying) {
    Serve(message);
  }
}

void StagingTarget::OnSlotsMade() {
  const Segment all = slots();
  context_.inner.Grant(link_, all.region, {all.data, all.bytes}, Rights::kReadWrite,
                       Awaited([this](GrantId grant, const CommandResult& result) {
                         if (!result.status.ok()) {
                           return Fail(WorkError::kLocalProtection, result.status.vendor_code());
                         }
                         slots_grant_ = grant;
                         // Nobody has been told the key.
                         if (has_failed()) return OnClosing(Quiet::kYes);
                         Send({.kind = StagingMessage::Kind::kOpened, .key = result.key});
                       }));
}

// All blocks are checked before any is copied. The peer may change the table meanwhile, so each
// entry is read once.
void StagingTarget::Serve(const StagingMessage& request) {
  const bool writes = request.kind == StagingMessage::Kind::kWrite;
  std::byte* const payload = Payload(request.slot);
  const std::byte* const table = payload - request.blocks * sizeof(StagedBlock);
  slots_[request.slot] = {.turn = request.turn, .is_copying = true};
  std::vector<StagedCopy> copies;
  std::vector<uint64_t> keys;
  size_t used = 0;
  for (size_t index = 0; index < request.blocks; ++index) {
    StagedBlock block;
    std::memcpy(&block, table + index * sizeof block, sizeof block);
    const auto found = exposed_.find(block.key);
    const Exposed* exposed = found != exposed_.end() ? &found->second : nullptr;
    if (exposed == nullptr || exposed->on_revoked ||
        !Allows(exposed->rights, writes ? Rights::kWrite : Rights::kRead) ||
        block.offset > exposed->bytes.size() ||
        block.bytes > std::min(exposed->bytes.size() - block.offset, kSlotPayloadBytes - used)) {
      return Answer(request, WorkError::kRemoteAccess);
    }
    copies.push_back({.gpu = exposed->gpu,
                      .user = exposed->bytes.data() + block.offset,
                      .slot = payload + used,
                      .bytes = block.bytes});
    used += block.bytes;
    if (keys.empty() || keys.back() != block.key) keys.push_back(block.key);
  }
  for (const uint64_t key : keys) ++exposed_.at(key).copies;
  Copy(writes ? Towards::kGpu : Towards::kHost, std::move(copies),
       [this, request, keys = std::move(keys)](const Status& status) {
         for (const uint64_t key : keys) EndCopy(key);
         Answer(request, status.ok() ? WorkError::kNone : WorkError::kRemoteAccess);
       });
}

void StagingTarget::Answer(const StagingMessage& request, WorkError error) {
  slots_[request.slot].is_copying = false;
  if (has_failed()) return;
  Send({.kind = StagingMessage::Kind::kDone,
        .slot = request.slot,
        .turn = request.turn,
        .error = error});
}

void StagingTarget::OnFailed(WorkError error, int vendor_code) {
  context_.report_down(link_, error, vendor_code);
}

void StagingTarget::OnClosing(Quiet quiet) {
  if (slots_grant_) context_.inner.Revoke(std::exchange(slots_grant_, {}), quiet, Awaited([] {}));
}

}  // namespace fenceline::internal
