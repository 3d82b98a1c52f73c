// Streaming: writers fill chunks, and the receiver pulls and checks each when it has
// room. docs/stream.md is the guide; <fenceline/engine.h> has the rules on threads.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/callback.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace fenceline::internal {
class HostedOutStream;
class InStream;
class ReceiverDriver;
class SourceDriver;
}  // namespace fenceline::internal

namespace fenceline::stream {

inline constexpr size_t kMaxNameBytes = 4096;
inline constexpr size_t kMaxChunkBytes = size_t{64} << 20;
inline constexpr size_t kMaxChunks = 4096;
inline constexpr size_t kMaxOpenStreams = 65536;  // Of one source.
inline constexpr uint64_t kMaxStreamBytes = INT64_MAX;

// One stream, on the source. Several threads may write to it at once. Each byte is written at most
// once: a write that overlaps an earlier one returns kInvalidArgument, and writes nothing. Bytes
// are copied before a call returns. Once the stream has failed, on either side, every call returns
// that failure. Destroying it fails the stream on both sides, unless it was closed.
class Writer {
 public:
  // Writes the bytes straight into the chunks, a part at a time. If it fails, so does the stream.
  using Fill = std::function<Status(uint64_t offset, std::span<std::byte> part)>;

  // These block while every chunk is in use, and drive the loop if no other thread does.
  Status Append(Bytes bytes);
  Status WriteAt(uint64_t offset, Bytes bytes);
  Status WriteAt(uint64_t offset, uint64_t bytes, const Fill& fill);
  // These never block. They return how many bytes there was room for.
  Result<size_t> TryWriteAt(uint64_t offset, Bytes bytes);
  Result<uint64_t> TryWriteAt(uint64_t offset, uint64_t bytes, const Fill& fill);

  // Success means that the receiver has every byte, and that its sink or reader has finished. The
  // first form blocks. With the second, `on_closed` runs exactly once, unless the call fails.
  Status Close();
  Status Close(Callback<void(const Status&)> on_closed);
  // The receiver is told the reason.
  void Abort(const Status& reason);

 private:
  friend struct internal::Access;
  detail::Handle<internal::HostedOutStream> handle_;
};

struct SourceOptions {
  std::string service = "stream";
  // The registered pool. Writes that follow each other share a chunk. If some streams fill it, as
  // many again are registered for the others that the receiver has accepted, one for each.
  size_t chunks = 32;
  size_t chunk_bytes = size_t{256} << 10;
  uint32_t lanes = 2;
  // A stream fails if it waits this long, in a write or to close, with no chunk moving.
  Duration timeout = std::chrono::minutes(1);
};

// When it is destroyed, streams that were closed get up to EngineOptions::linger to finish, as they
// do when the engine closes. The rest fail. Every on_closed has run by then.
class Source {
 public:
  // It does not wait for the receiver. Writing may start before that is up.
  static Result<Source> Connect(Engine& engine, std::string_view address,
                                SourceOptions options = {});

  Result<Writer> Open(std::string_view name);

 private:
  friend struct internal::Access;
  detail::Handle<internal::SourceDriver> handle_;
};

// Takes a stream's bytes. Both run on an I/O thread, and must not destroy the Receiver.
struct Sink {
  // For each checked chunk, in any order, and on several threads at once. A failure fails the
  // stream.
  std::function<Status(uint64_t offset, Bytes bytes)> write;
  // Exactly once, after the last write, with the stream's size or its failure. If that is success,
  // the source gets what this returns.
  std::function<Status(const Result<uint64_t>& size)> finish = {};
};

// A stream's bytes, in order, while it is still being written. For one thread at a time.
// Destroying it fails the stream, unless it was read to its end.
class Reader {
 public:
  // Blocks until there is at least one byte, and returns how many it copied, or zero at the end.
  // What was never written reads as zeros. After kTimeout it may be called again.
  Result<size_t> Read(std::span<std::byte> into, Duration timeout = kForever);

 private:
  friend struct internal::Access;
  detail::Handle<internal::InStream> handle_;
};

// A new stream, on the receiver. Answer it once: in the callback, or later from any thread. Nothing
// is pulled before that. One that is destroyed unanswered is refused.
class Incoming {
 public:
  // The source chose it, so do not use it as a path unchecked.
  const std::string& name() const { return name_; }

  // Unless this fails, `sink.finish` runs.
  Status Consume(Sink sink);
  // The file appears at `path` only when it is whole and synced. Unless this fails, `on_done` runs,
  // on an I/O thread.
  Status SaveTo(const std::string& path, std::function<void(const Status&)> on_done = {});
  Result<Reader> Read();
  void Refuse(std::string_view reason);

 private:
  friend class internal::ReceiverDriver;
  friend struct internal::Access;
  detail::Handle<internal::InStream> handle_;
  std::string name_;
};

struct ReceiverOptions {
  std::string service = "stream";
  // For each source, in that source's size, so that a slow consumer holds up no other source. If
  // sinks fill them, the source's other streams get as many again, one for each.
  size_t chunks = 32;
  // Sources beyond this much in all have to wait.
  size_t max_pool_bytes = size_t{4} << 30;
  // With none, and in a simulated cluster, sinks run from the loop. With two or more, up to 64 that
  // have been in one call for a third of the peer timeout are replaced, for the other streams.
  uint32_t io_threads = 2;
  // Where chunks wait that have come ahead of a Reader and fill the pool. The default is TMPDIR.
  std::string spill_folder = {};
  // The streams of a source fail if it is gone for this long.
  Duration timeout = std::chrono::minutes(1);
  // The most that waits in `spill_folder`, for each source. At the limit its writers wait. The
  // stream that holds the most fails if no reader can make room, or none has for half of `timeout`.
  uint64_t max_spill_bytes = uint64_t{64} << 30;
};

// Destroying it fails the streams that are not whole, and waits until every sink has finished. It
// then waits up to EngineOptions::linger until the sources know which streams have succeeded. An
// engine that closes waits as long, for the sinks and the sources together.
class Receiver {
 public:
  // Serves the sources that reach `engine`; see Engine::Listen().
  static Result<Receiver> Start(Engine& engine, ReceiverOptions options,
                                std::function<void(Incoming)> on_stream);

 private:
  friend struct internal::Access;
  detail::Handle<internal::ReceiverDriver> handle_;
};

}  // namespace fenceline::stream
