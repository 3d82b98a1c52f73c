// One end of an shm link. A rebuild has new memory, so a peer that wakes late writes into pages
// that nobody reads.
#pragma once

#include <string>

#include "soft/copying/link.h"
#include "soft/shm/rendezvous.h"
#include "soft/shm/rings.h"

namespace fenceline::internal {

// A record's messages fit in this, each on a cache line of its own.
inline constexpr size_t kRoomForARecord =
    kMaxRecordPayloadBytes + kMaxRecordBlocks * kCacheLineBytes;

// A link is awake, and is polled, or has asked its peer to ring its bell.
class ShmLink final : public CopyingLink, public ListNode<ShmLink> {
 public:
  // It is in `awake` while it is.
  ShmLink(CopyingDevice& device, const Rendezvous& rendezvous, List<ShmLink>& awake)
      : CopyingLink(device), rendezvous_(rendezvous), awake_(awake) {}

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override;
  Duration IdleTime(LinkId /*link*/) override { return Until(last_moved_, device_.now()); }
  void OnReady(uint32_t events) override;

  // For a link that is awake. Each may take it off the list.
  void Poll() {
    in_.PrefetchSecondLine();
    if (in_.is_stamped() || has_blocks_to_send() || awaits_placing()) Move();
  }
  // It stays awake if it has something to do.
  void TryToSleep();

 private:
  // shm_setup.cc
  void OnMail();
  void OnAnswer();
  void UseRings(bool dials, std::string_view acceptors_token);
  void CloseMailbox();
  void OnBell();
  void Shut(WorkError cause) override;

  // shm_link.cc
  void Move();
  // These return whether they moved anything.
  bool Receive();
  bool Transmit();
  // For the record under the cursor. They return false if it has broken the link.
  bool ReceiveMessage(const std::byte* from, size_t bytes);
  bool ReceiveBlocks(const RecordHeader& header);
  bool SendAtOnce(const Work& work);
  // Returns false if nothing could go.
  bool SendRecord();
  void Publish(const RecordHeader& header);
  bool HasRoom(const RecordHeader& header);
  void Wake();
  void RingIfPeerIs(Asleep at_least);

  const Rendezvous& rendezvous_;
  List<ShmLink>& awake_;
  RingCursor in_;
  RingCursor out_;
  RingEnd* ours_ = nullptr;
  RingEnd* theirs_ = nullptr;
  uint64_t writable_until_ = kRingBytes;
  uint64_t consumed_told_ = 0;
  uint32_t placed_told_ = 0;
  TimePoint last_moved_;

  MappedRings rings_;
  Descriptor bell_;
  Descriptor mailbox_;
  uint64_t mailbox_name_ = 0;
  std::string peers_token_;
  bool dials_ = false;
  bool is_up_ = false;
};

}  // namespace fenceline::internal
