#include "soft/copying/link.h"

#include <memory>
#include <utility>

#include "transport/base/random.h"
#include "transport/base/wire.h"

namespace fenceline::internal {

// It works on this link alone. Its version makes sure that it does not come back soon.
class CopyingLink::TableKey final : public Key {
 public:
  TableKey(CopyingLink& link, ExposedId id) : link_(link), id_(id) {}
  ~TableKey() override { link_.Withdraw(id_); }
  RemoteKey remote() const override { return {.address = 0, .key = id_.Pack()}; }

 private:
  CopyingLink& link_;
  const ExposedId id_;
};

CopyingLink::CopyingLink(CopyingDevice& device)
    : device_(device), token_(Encode(SystemRandom(), SystemRandom())) {
  static_assert(kLinkTokenBytes == 2 * sizeof(uint64_t));
}

void CopyingLink::Expose(RegionId /*region*/, std::span<std::byte> bytes, Rights rights,
                         KeyCallback done) {
  const ExposedId id = exposed_.Insert({.bytes = bytes, .rights = rights});
  done(std::unique_ptr<Key>(std::make_unique<TableKey>(*this, id)));
}

// A copy that has begun cannot be left out of the stream.
void CopyingLink::Withdraw(ExposedId id) {
  if (exposed_.Take(id).copies > 0) Break(WorkError::kRemoteAccess);
}

bool CopyingLink::QueueReply(const Block& read) {
  if (read.bytes != 0 || answering_ == kCopiedQueueDepth) return Break(WorkError::kOther, EPROTO);
  std::byte* const source = BeginCopy(read, Rights::kRead);
  if (source == nullptr) return Break(WorkError::kRemoteAccess);
  ++answering_;
  Transfer& reply = transfers_.Take();
  reply.next = {.kind = Block::Kind::kReply, .key = read.key, .rest = read.rest};
  reply.op = {};
  reply.local.assign(1, {.data = source, .bytes = read.rest, .region = {}});
  reply.segment = 0;
  replies_.PushBack(reply);
  return true;
}

bool CopyingLink::Break(WorkError error, int vendor_code) {
  if (is_shut_) return false;
  device_.LinkDown(id_, error, vendor_code);
  Stop(error, vendor_code);
  return false;
}

bool CopyingLink::Close(TimePoint /*now*/) {
  if (!is_shut_) Stop(WorkError::kFlushed, 0);
  return true;
}

// As on a NIC, the oldest operation gets the error, and the rest are flushed.
void CopyingLink::Stop(WorkError error, int vendor_code) {
  is_shut_ = true;
  Shut(error);
  for (List<Transfer>* list : {&unplaced_, &filling_, &reads_, &leaving_, &own_, &replies_}) {
    while (const Transfer* transfer = list->PopFront()) {
      if (!transfer->op) continue;
      device_.Complete(transfer->op, std::exchange(error, WorkError::kFlushed),
                       std::exchange(vendor_code, 0));
    }
  }
}

}  // namespace fenceline::internal
