// Moves one batch of a checkpoint. Failures are thrown.
#pragma once

#include <fenceline/stream.h>

#include "checkpoint/caller.h"
#include "checkpoint/snapshot.h"

namespace fenceline::internal::checkpoint {

class BatchSender {
 public:
  using OnChange = std::function<void(const api::Change&)>;

  // With `on_change` it only compares.
  BatchSender(Task& task, Caller& caller, stream::Source& source, Snapshot& snapshot,
              const OnChange& on_change)
      : task_(task), caller_(caller), source_(source), snapshot_(snapshot), on_change_(on_change) {}

  // Forgets a batch that was cut short.
  void Reset();
  // Starts a batch of the next entries that were listed. The receiver looks at what it has of them
  // while we do other things. Finish() the last one first.
  void Begin(std::vector<Found> entries);
  // Returns once the receiver has synced the batch, if there is one.
  void Finish();
  // Such bytes cannot be read again.
  bool has_read_input() const { return has_read_input_; }

 private:
  struct File {
    const Found* found = nullptr;
    uint64_t start = 0;  // In the batch's stream.
    uint64_t held = 0;   // How much the receiver has to compare with.
    uint64_t sent = 0;
  };
  // Blocks that wait for the receiver to say whether it has them.
  struct Window {
    struct Block {
      File* file = nullptr;
      uint64_t offset = 0;
      Bytes bytes;
    };
    std::vector<std::byte> storage;
    size_t used = 0;
    std::vector<Block> blocks;
    std::string request;
    std::optional<Caller::Asked> asked;
  };

  void SendFile(File& file);
  // Returns its size.
  uint64_t SendInput(File& file);
  // Room for the next block to compare. Fill it, and call Compare().
  std::span<std::byte> Reserve(size_t bytes);
  Digest Compare(File& file, uint64_t offset, Bytes block);
  void AskAboutWindow();
  void SendMissing(Window& window);
  void Write(File& file, uint64_t offset, size_t bytes, const stream::Writer::Fill& fill);
  void Write(File& file, uint64_t offset, Bytes block);
  void Check(const Status& of_stream);

  Task& task_;
  Caller& caller_;
  stream::Source& source_;
  Snapshot& snapshot_;
  const OnChange& on_change_;
  bool has_read_input_ = false;
  RunningDigest digest_;

  std::vector<Found> entries_;
  std::optional<Caller::Asked> begun_;
  std::vector<File> files_;
  std::string stream_name_;
  // It is opened for the first byte that is missing.
  std::optional<stream::Writer> writer_;
  std::optional<std::stop_callback<std::function<void()>>> aborter_;
  // We fill one while the receiver compares the other.
  Window filling_;
  Window compared_;
};

}  // namespace fenceline::internal::checkpoint
