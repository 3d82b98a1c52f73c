// A real tcp or shm device with one link, whose other end is played by hand and may say anything.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "soft/copying/block.h"
#include "soft/shm/rings.h"
#include "transport/device.h"

namespace fenceline::internal {

class ForgedPeer {
 public:
  static constexpr size_t kGrantBytes = 1000;

  // "tcp" or "shm". The link is up when it returns.
  explicit ForgedPeer(const std::string& device);

  // As the device frames them.
  std::string Frame(const std::vector<Block>& blocks, std::string_view payload) const;
  // On tcp any bytes of the stream. On shm all of a record but its stamp.
  void Send(std::string_view bytes);
  void SayPlaced(uint32_t total);
  // Makes room, and on shm says that `claimed` bytes were read.
  void Consume(uint64_t claimed);
  void HangUp();

  // The device's own side.
  void Post(Opcode opcode, size_t bytes);
  void RevokeWritable();
  void Poll();
  // Closes the link, and returns all that it should not have done.
  std::vector<std::string> Finish();

  RemoteKey writable() const { return keys_.at(0); }
  RemoteKey readable() const { return keys_.at(1); }
  // The bytes behind writable(), which start as zeros.
  std::string_view written() const;
  const std::optional<WorkError>& failure() const { return failure_; }
  const std::vector<std::string>& messages() const { return messages_; }
  size_t succeeded() const { return succeeded_; }

 private:
  // Registered, between two guards.
  Segment Allocate(size_t bytes);
  void JoinOverTcp(const std::string& address);
  void JoinOverShm(const std::string& address);

  const bool is_shm_;
  std::vector<std::string> violations_;
  std::deque<std::vector<std::byte>> memory_;
  std::unique_ptr<Device> device_;
  LinkId link_;
  std::string address_;
  std::vector<GrantId> grants_;
  std::vector<RemoteKey> keys_;
  std::optional<std::string> written_at_revoke_;
  bool is_up_ = false;
  bool is_closed_ = false;
  std::optional<WorkError> failure_;
  std::vector<std::string> messages_;
  uint64_t posted_ = 0;
  size_t succeeded_ = 0;

  Descriptor socket_;
  MappedRings rings_;
  RingCursor cursor_;
};

// Plays a peer whose every step follows from `script`, which may be any bytes. As Finish().
std::vector<std::string> PlayForgedPeer(const std::string& device, std::string_view script);

}  // namespace fenceline::internal
