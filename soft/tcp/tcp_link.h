// One end of a tcp link: one socket. The kernel holds only copies, so closing it is the fence.
#pragma once

#include <sys/uio.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "soft/copying/link.h"

namespace fenceline::internal {

// A frame is this, a table of blocks, and then their payloads. So one system call sends many
// operations, and one receives them straight into place.
struct FrameHeader {
  uint32_t blocks = 0;
  uint32_t placed = 0;  // See CopyingLink::placed().
};
inline constexpr size_t kMaxFrameBlocks = 128;

class TcpLink;

// What a link needs of its device, beyond CopyingDevice.
class TcpLinks {
 public:
  // By token: the links whose peer is about to dial the control plane's port.
  virtual std::map<std::string, TcpLink*, std::less<>>& expecting() = 0;
  virtual void OnInput(TcpLink& link) = 0;
  // Only the epoll set says when it can go on.
  virtual void OnWaitingToSend(bool waits) = 0;
  virtual void OnShut(TcpLink& link) = 0;

 protected:
  ~TcpLinks() = default;
};

class TcpLink final : public CopyingLink {
 public:
  TcpLink(CopyingDevice& device, TcpLinks& links) : CopyingLink(device), links_(links) {}

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override;
  Duration IdleTime(LinkId link) override;
  void OnReady(uint32_t events) override;

  // The peer's connection, which has given our token.
  void Adopt(Descriptor socket);
  // Reads without asking the epoll set first. The link is up.
  void Poll();

 private:
  enum class State : uint8_t { kUnconnected, kConnecting, kAwaitingAnswer, kUp };

  // Memory that a system call may cover in part.
  class Pieces {
   public:
    bool empty() const { return first_ == all_.size(); }
    std::span<iovec> rest() { return std::span(all_).subspan(first_); }
    void Add(const void* data, size_t bytes);
    void Drop(size_t bytes);
    void Clear();

   private:
    std::vector<iovec> all_;
    size_t first_ = 0;
  };

  // tcp_setup.cc
  Status Dial();
  void SendOpening();
  void ReadAnswer();
  void ComeUp();
  void WaitToSend(bool waits);
  void Shut(WorkError cause) override;
  bool BreakForErrno();

  // tcp_sending.cc
  void Transmit();
  bool BuildFrame();
  ssize_t SendRestOfFrame();

  // tcp_receiving.cc
  void Receive();
  // Returns how many bytes came, and sets `drained` if the kernel has no more.
  size_t ReadOnce(bool& drained);
  // These return false if the link has broken.
  bool Parse(std::span<const std::byte> input);
  bool ParseTable(std::span<const std::byte>& input);
  void OnPayload(size_t bytes);
  // The next `bytes` in one piece, once they have all come. They last until the next call.
  std::optional<std::span<const std::byte>> Collect(std::span<const std::byte>& input,
                                                    size_t bytes);
  bool expects_message() const {
    return in_block_ < in_table_.size() && in_table_[in_block_].kind == Block::Kind::kSend;
  }

  TcpLinks& links_;
  Descriptor socket_;
  State state_ = State::kUnconnected;
  bool dials_ = false;
  bool waits_to_send_ = false;
  std::string address_to_dial_;
  std::string peers_token_;

  // The frame that is leaving.
  struct Departure {
    size_t end = 0;  // Within the frame's payload.
    Transfer* transfer = nullptr;
  };
  std::vector<std::byte> out_table_;
  Pieces out_;
  size_t out_bytes_ = 0;
  size_t out_sent_ = 0;
  std::vector<Departure> departures_;
  size_t departed_ = 0;
  uint32_t placed_told_ = 0;

  // The frame that is coming in.
  std::optional<size_t> in_table_bytes_;  // Between its header and its table.
  std::vector<Block> in_table_;
  size_t in_block_ = 0;   // The first that is not complete.
  size_t in_filled_ = 0;  // Of that.
  Pieces in_;             // Where all payloads but those of messages go.
  std::vector<std::byte> partial_;
  bool partial_is_spent_ = false;
  bool kept_a_message_ = false;
};

}  // namespace fenceline::internal
